#include "cuda_driver.h"

#include <dlfcn.h>

#include <optional>

namespace layerclock::cuda {
namespace {

std::optional<Driver> Open() {
  // The framework has loaded this already, so the name leads to its copy.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  const auto find = [library](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
    return function != nullptr;
  };
  // These are the names that cuda.h maps to. cuEventElapsedTime has had its _v2 since CUDA 12.8.
  Driver driver;
  const bool found = find(driver.current_context, "cuCtxGetCurrent") &&
                     find(driver.push_context, "cuCtxPushCurrent_v2") &&
                     find(driver.pop_context, "cuCtxPopCurrent_v2") &&
                     find(driver.context_of_stream, "cuStreamGetCtx") &&
                     find(driver.create_stream, "cuStreamCreate") &&
                     find(driver.capture_status, "cuStreamIsCapturing") &&
                     find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode") &&
                     find(driver.create_event, "cuEventCreate") &&
                     find(driver.destroy_event, "cuEventDestroy_v2") &&
                     find(driver.record_event, "cuEventRecord") &&
                     find(driver.query_event, "cuEventQuery") &&
                     (find(driver.elapsed_milliseconds, "cuEventElapsedTime_v2") ||
                      find(driver.elapsed_milliseconds, "cuEventElapsedTime"));
  return found ? std::optional(driver) : std::nullopt;
}

}  // namespace

const Driver* LoadDriver() noexcept {
  static const std::optional<Driver> driver = Open();
  return driver ? &*driver : nullptr;
}

InContext::InContext(Context context) noexcept {
  Context current = nullptr;
  if (LoadDriver()->current_context(&current) != kSuccess) return;
  pushed_ = current != context && LoadDriver()->push_context(context) == kSuccess;
  ok_ = pushed_ || current == context;
}

InContext::~InContext() {
  Context popped;
  if (pushed_) LoadDriver()->pop_context(&popped);
}

BesideCaptures::BesideCaptures() noexcept
    : exchanged_(LoadDriver()->exchange_capture_mode(&mode_) == kSuccess) {}

BesideCaptures::~BesideCaptures() {
  if (exchanged_) LoadDriver()->exchange_capture_mode(&mode_);
}

}  // namespace layerclock::cuda
