// What the recorder offers to the marker op, which lives in another shared library.
#ifndef LAYERCLOCK_RECORDER_API_H_
#define LAYERCLOCK_RECORDER_API_H_

#include <cstddef>
#include <cstdint>

#define LAYERCLOCK_EXPORT extern "C" __attribute__((visibility("default")))

namespace layerclock {

// Who wrote a record, and so how the step was really executed. In the order of `Execution` in
// `_model/records.py`.
enum Execution : int16_t { kEager = 0, kGraph = 1, kXla = 2, kFhe = 3, kInductor = 4 };

// A marker holds one or more stamps, each a (channel, code, tag) triple. The recorder does not
// interpret them; `_model/records.py` does.
constexpr size_t kStampSize = 3;

// The code that says "a compiler has just run", so the step it ran for is warm-up.
constexpr int32_t kWarmUpCode = -1;

// A thread's id keeps its records apart from another's. A marker that cannot read its token gives
// this one, and gets the id of the thread to which its stream is assigned.
constexpr int32_t kUnknownThread = 0;
constexpr int32_t kMaxThreadId = (1 << 30) - 1;
// Markers with this id are switched off.
constexpr int32_t kSwitchedOff = kMaxThreadId + 1;

// Stamps as a marker hands them over.
struct Stamps {
  const int32_t* triples;
  size_t count;
  int32_t thread_id;
  Execution execution;
};

// Neither function waits or throws.
struct RecorderApi {
  // Writes a record for each stamp.
  void (*write)(Stamps stamps);
  // Also queues an event on a CUstream, from which the records later get a device time.
  void (*write_on_stream)(Stamps stamps, void* stream);
};

}  // namespace layerclock

#endif  // LAYERCLOCK_RECORDER_API_H_
