// The run-time half of the marker under XLA, and this library's link to the recorder.
#ifndef LAYERCLOCK_XLA_HANDLER_H_
#define LAYERCLOCK_XLA_HANDLER_H_

#include "recorder_api.h"

#define LAYERCLOCK_EXPORT extern "C" __attribute__((visibility("default")))

namespace layerclock {

// The custom call takes the token first and has the attribute `stamps`, an array of int32.
constexpr char kCustomCallTarget[] = "layerclock_mark";

// Hands stamps to the recorder. Does nothing until `layerclock_attach` has been called.
void WriteStamps(const int32_t* stamps, size_t count, int32_t lane, Source source) noexcept;

}  // namespace layerclock

LAYERCLOCK_EXPORT void layerclock_attach(const layerclock::RecorderApi* api);

#endif  // LAYERCLOCK_XLA_HANDLER_H_
