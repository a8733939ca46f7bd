// The run-time half of the marker under XLA, and this library's link to the recorder.
#ifndef LAYERCLOCK_XLA_HANDLER_H_
#define LAYERCLOCK_XLA_HANDLER_H_

#include "../recorder/recorder_api.h"
#include "xla/ffi/api/c_api.h"

namespace layerclock {

// The custom call takes the token first and has the attribute `stamps`, an array of int32.
constexpr char kCustomCallTarget[] = "layerclock_mark";

// Gives the markers that are put in after fusion their token. It returns its operand, a thread's
// id. With none, as in a loop, it returns the last that it was given for the same attribute
// `program`.
constexpr char kThreadIdTarget[] = "layerclock_thread_id";

// The recorder. It records nothing until `layerclock_attach` has been called.
const RecorderApi& AttachedRecorder() noexcept;

}  // namespace layerclock

LAYERCLOCK_EXPORT void layerclock_attach(const layerclock::RecorderApi* api);

// The custom call's handlers, for the platforms "Host" and "CUDA".
LAYERCLOCK_EXPORT XLA_FFI_Error* layerclock_mark_on_host(XLA_FFI_CallFrame* call);
LAYERCLOCK_EXPORT XLA_FFI_Error* layerclock_mark_on_cuda(XLA_FFI_CallFrame* call);
LAYERCLOCK_EXPORT XLA_FFI_Error* layerclock_thread_id_on_host(XLA_FFI_CallFrame* call);

#endif  // LAYERCLOCK_XLA_HANDLER_H_
