#include "xla_handler.h"

#include <atomic>

#include "xla/ffi/api/ffi.h"

extern "C" const XLA_FFI_Api* XLA_FFI_GetApi();

namespace layerclock {
namespace {

namespace ffi = xla::ffi;

std::atomic<const RecorderApi*> recorder{nullptr};

// Every result is an alias of an operand, so there is nothing to copy.
ffi::Error MarkOnHost(ffi::BufferR0<ffi::S32> token, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Span<const int32_t> stamps) {
  WriteStamps(stamps.begin(), stamps.size() / kStampSize, *token.typed_data(), kXla);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kMarkOnHost, MarkOnHost,
                       ffi::Ffi::Bind()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<ffi::Span<const int32_t>>("stamps"));
XLA_FFI_REGISTER_HANDLER(XLA_FFI_GetApi(), kCustomCallTarget, "Host", kMarkOnHost);

}  // namespace

void WriteStamps(const int32_t* stamps, size_t count, int32_t lane, Source source) noexcept {
  if (const RecorderApi* api = recorder.load(std::memory_order_acquire)) {
    api->write(stamps, count, lane, source);
  }
}

}  // namespace layerclock

void layerclock_attach(const layerclock::RecorderApi* api) {
  layerclock::recorder.store(api, std::memory_order_release);
}
