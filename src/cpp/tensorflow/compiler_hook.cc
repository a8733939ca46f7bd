// Hands the scheduled XLA programs of labelled functions to Python, which adds the markers.
#include <cstddef>

#include "../recorder/recorder_api.h"

namespace layerclock {

// Replaces the module with a serialised HloModuleProto. If XLA refuses that, nothing changes.
using Reply = bool (*)(void* context, const char* module, size_t size);
// Calls `reply` once, or not at all to leave the module as it is.
using Rewrite = void (*)(const char* name, const char* module, size_t size, Reply reply,
                         void* context);

}  // namespace layerclock

#if __has_include("xla/service/xla_transform.h")

#include <memory>
#include <string>

#include "xla/service/hlo_verifier.h"
#include "xla/service/xla_transform.h"

namespace layerclock {
namespace {

struct Compilation {
  xla::HloModule* module;
  bool changed = false;
  absl::Status status = absl::OkStatus();
};

// A fault that XLA found only later would fail the user's step, so a copy is checked first.
bool Replace(void* context, const char* bytes, size_t size) {
  Compilation& compilation = *static_cast<Compilation*>(context);
  xla::HloModuleProto proto;
  if (!proto.ParseFromArray(bytes, size)) return false;
  const auto copy = xla::HloModule::CreateFromProto(proto, compilation.module->config());
  xla::HloVerifier verifier(/*layout_sensitive=*/false, /*allow_mixed_precision=*/true);
  if (!copy.ok() || !verifier.Run(copy->get()).ok()) return false;
  compilation.status = xla::UpdateHloModuleFromProto(compilation.module, proto);
  return compilation.changed = compilation.status.ok();
}

class InsertMarkers : public xla::HloXlaTransform {
 public:
  explicit InsertMarkers(Rewrite rewrite) : HloXlaTransform("layerclock"), rewrite_(rewrite) {}

  absl::StatusOr<bool> Transform(xla::HloModule* module) override {
    // A module is named after its function. No other program costs more than this comparison.
    const std::string name = module->name();
    if (name.find("_layerclock_") == std::string::npos) return false;
    xla::HloModuleProto proto;
    module->ToProto(&proto);
    const std::string bytes = proto.SerializeAsString();
    Compilation compilation{module};
    rewrite_(name.c_str(), bytes.data(), bytes.size(), Replace, &compilation);
    if (!compilation.status.ok()) return compilation.status;
    return compilation.changed;
  }

 private:
  const Rewrite rewrite_;
};

}  // namespace
}  // namespace layerclock

LAYERCLOCK_EXPORT bool layerclock_hook_compiler(layerclock::Rewrite rewrite) {
  xla::RegisterHloXlaTransform(xla::HloXlaTransform::PipelineStage::kPostScheduler,
                               std::make_shared<layerclock::InsertMarkers>(rewrite));
  return true;
}

#else

LAYERCLOCK_EXPORT bool layerclock_hook_compiler(layerclock::Rewrite) { return false; }

#endif
