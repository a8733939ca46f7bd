#include "xla_handler.h"

#include <atomic>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Triples = ffi::Span<const int32_t>;

namespace layerclock {
namespace {

constexpr RecorderApi kNoRecorder{[](Stamps) {}, [](Stamps, void*) {}};
std::atomic<const RecorderApi*> recorder{&kNoRecorder};

Stamps StampsOf(Triples triples, int32_t thread_id) {
  return {triples.begin(), triples.size() / kStampSize, thread_id, kXla};
}

// Every result is an alias of an operand, so neither handler has anything to copy.
ffi::Error MarkOnHost(ffi::BufferR0<ffi::S32> token, ffi::RemainingArgs, ffi::RemainingRets,
                      Triples stamps) {
  AttachedRecorder().write(StampsOf(stamps, *token.typed_data()));
  return ffi::Error::Success();
}

// Programs are numbered one after another, so two that run at once are not so far apart.
constexpr size_t kPrograms = 4096;
std::atomic<int32_t> thread_of_program[kPrograms];
static_assert(kUnknownThread == 0, "a program that is given no id must read this one");

ffi::Error ThreadIdOnHost(ffi::RemainingArgs given, ffi::ResultBufferR0<ffi::S32> token,
                          int64_t program) {
  std::atomic<int32_t>& remembered = thread_of_program[program % kPrograms];
  if (given.empty()) {
    *token->typed_data() = remembered.load();
    return ffi::Error::Success();
  }
  auto thread_id = given.get<ffi::BufferR0<ffi::S32>>(0);
  if (!thread_id.has_value()) return thread_id.error();
  remembered.store(*token->typed_data() = *thread_id->typed_data());
  return ffi::Error::Success();
}

// The token is in device memory here, and only orders the markers.
ffi::Error MarkOnCuda(void* stream, ffi::RemainingArgs, ffi::RemainingRets, Triples stamps) {
  AttachedRecorder().write_on_stream(StampsOf(stamps, kUnknownThread), stream);
  return ffi::Error::Success();
}

}  // namespace

const RecorderApi& AttachedRecorder() noexcept { return *recorder.load(std::memory_order_acquire); }

}  // namespace layerclock

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    layerclock_mark_on_host, layerclock::MarkOnHost,
    ffi::Ffi::Bind().Arg<ffi::BufferR0<ffi::S32>>().RemainingArgs().RemainingRets().Attr<Triples>(
        "stamps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    layerclock_thread_id_on_host, layerclock::ThreadIdOnHost,
    ffi::Ffi::Bind().RemainingArgs().Ret<ffi::BufferR0<ffi::S32>>().Attr<int64_t>("program"));

// It does not claim kCmdBufferCompatible, so XLA keeps it out of CUDA graphs and calls it each run.
XLA_FFI_DEFINE_HANDLER_SYMBOL(layerclock_mark_on_cuda, layerclock::MarkOnCuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Triples>("stamps"));

void layerclock_attach(const layerclock::RecorderApi* api) {
  layerclock::recorder.store(api, std::memory_order_release);
}
