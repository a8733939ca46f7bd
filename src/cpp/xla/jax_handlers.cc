// The markers of a JAX program. This file is compiled against the headers of the user's jaxlib.
//
// JAX runs a program later, on threads of its own, and one program serves all its devices. So a
// marker holds the stamps of every device, and works out for itself which thread id to write under.

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "../recorder/recorder_api.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const int32_t>;

namespace layerclock {
namespace {

const RecorderApi* recorder = nullptr;  // set before the handlers are registered

constexpr int32_t kDevices = 256;
constexpr int32_t kMostAtOnce = 64;

// The runs that are under way on one device. A run takes the first free slot, which gives its
// thread id. So runs that follow each other share an id, and those that overlap do not.
class Runs {
 public:
  // Returns kMostAtOnce if all are taken.
  int32_t SlotOf(int64_t run) noexcept {
    const int64_t key = run | kTaken;
    const int32_t used = used_.load();
    for (int32_t slot = 0; slot < used; ++slot) {
      if (slots_[slot].load() == key) return slot;
    }
    for (int32_t slot = 0; slot < kMostAtOnce; ++slot) {
      if (int64_t free = 0; slots_[slot].compare_exchange_strong(free, key)) {
        for (int32_t seen = used; seen <= slot && !used_.compare_exchange_weak(seen, slot + 1);) {
        }
        return slot;
      }
    }
    return kMostAtOnce;
  }

  void End(int32_t slot) noexcept { slots_[slot].store(0); }

  std::atomic<void*> stream{nullptr};  // that of its latest marker on a GPU

 private:
  static constexpr int64_t kTaken = int64_t{1} << 62;
  std::atomic<int64_t> slots_[kMostAtOnce]{};
  std::atomic<int32_t> used_{0};
};

Runs runs_on[kDevices];

// With `stream` null, the marker is on the CPU.
ffi::Error Write(void* stream, int64_t run, int32_t device, const int32_t* triples, size_t count,
                 bool last) {
  Runs& runs = runs_on[device % kDevices];
  const int32_t slot = runs.SlotOf(run);
  if (slot == kMostAtOnce) return ffi::Error::Success();
  const Stamps stamps{triples, count, kMaxThreadId - slot, kXla};
  if (count > 0 && stream == nullptr) recorder->write(stamps);
  if (count > 0 && stream != nullptr) {
    runs.stream.store(stream);
    recorder->write_on_stream(stamps, stream);
  }
  if (last) runs.End(slot);
  return ffi::Error::Success();
}

// `devices` has the device of each stamp, and those of one device are side by side. Every result is
// an alias of an operand, so there is nothing to copy.
ffi::Error MarkOnCuda(void* stream, ffi::RunId run, int32_t device, ffi::RemainingArgs,
                      ffi::RemainingRets, Numbers stamps, Numbers devices, bool last) {
  const int32_t* first = std::find(devices.begin(), devices.end(), device);
  const int32_t* own = stamps.begin() + (first - devices.begin()) * kStampSize;
  return Write(stream, run.run_id, device, own, std::count(first, devices.end(), device), last);
}

ffi::Error MarkOnHost(ffi::RunId run, int32_t device, ffi::RemainingArgs operands,
                      ffi::RemainingRets results, Numbers stamps, Numbers devices, bool last) {
  return MarkOnCuda(nullptr, run, device, operands, results, stamps, devices, last);
}

// Python's own records all go through one program, of one call. A GPU's handler cannot read its
// operand, so the address of that says which stamps are meant.
std::mutex listed_lock;
std::unordered_map<const void*, std::vector<int32_t>> listed;

ffi::Error WriteOnCuda(void* stream, ffi::RunId run, int32_t device, ffi::AnyBuffer key,
                       ffi::RemainingRets) {
  const std::lock_guard lock(listed_lock);
  const std::vector<int32_t>& stamps = listed[key.untyped_data()];
  return Write(stream, run.run_id, device, stamps.data(), stamps.size() / kStampSize, true);
}

ffi::Error WriteOnHost(ffi::RunId run, int32_t device, ffi::AnyBuffer key,
                       ffi::RemainingRets results) {
  return WriteOnCuda(nullptr, run, device, key, results);
}

// On the CPU all markers claim to write this token, which keeps them in order.
ffi::Error MakeToken(ffi::ResultBufferR0<ffi::S32> token, int64_t /*program*/) {
  *token->typed_data() = kUnknownThread;
  return ffi::Error::Success();
}

template <typename Binding>
auto AsMarker(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::RunId>()
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<Numbers>("stamps")
      .template Attr<Numbers>("devices")
      .template Attr<bool>("last");
}

template <typename Binding>
auto AsWriter(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::RunId>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingRets();
}

}  // namespace
}  // namespace layerclock

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(layerclock_mark_on_host, layerclock::MarkOnHost,
                              layerclock::AsMarker(ffi::Ffi::Bind()));

// It does not claim kCmdBufferCompatible, so XLA keeps it out of CUDA graphs and calls it each run.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    layerclock_mark_on_cuda, layerclock::MarkOnCuda,
    layerclock::AsMarker(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(layerclock_write_on_host, layerclock::WriteOnHost,
                              layerclock::AsWriter(ffi::Ffi::Bind()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    layerclock_write_on_cuda, layerclock::WriteOnCuda,
    layerclock::AsWriter(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    layerclock_thread_id_on_host, layerclock::MakeToken,
    ffi::Ffi::Bind().Ret<ffi::BufferR0<ffi::S32>>().Attr<int64_t>("program"));

#pragma GCC visibility pop

LAYERCLOCK_EXPORT void layerclock_attach(const layerclock::RecorderApi* api) {
  layerclock::recorder = api;
}

LAYERCLOCK_EXPORT void layerclock_list(const void* key, const int32_t* stamps, int32_t size) {
  const std::lock_guard lock(layerclock::listed_lock);
  layerclock::listed[key].assign(stamps, stamps + size);
}

// Null until a marker has run on that GPU.
LAYERCLOCK_EXPORT void* layerclock_stream_of(int32_t device) {
  return layerclock::runs_on[device % layerclock::kDevices].stream.load();
}
