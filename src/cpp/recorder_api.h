// What the recorder offers to the marker op, which lives in another shared library.
#ifndef LAYERCLOCK_RECORDER_API_H_
#define LAYERCLOCK_RECORDER_API_H_

#include <cstddef>
#include <cstdint>

#define LAYERCLOCK_EXPORT extern "C" __attribute__((visibility("default")))

namespace layerclock {

// Who wrote a record, and so how the step was really executed.
enum Source : int32_t { kEager = 0, kGraph = 1, kXla = 2, kFhe = 3 };

// A marker holds one or more stamps, each a (channel, site, tag) triple. The recorder does not
// interpret them; `_results/sites.py` does.
constexpr size_t kStampSize = 3;

// The site that says "a compiler has just run", so the step it ran for is warm-up.
constexpr int32_t kWarmUpSite = -1;

// A lane keeps one thread's records apart from another's. A marker that cannot see its token
// names this one, and gets the lane of the thread that is using its stream.
constexpr int32_t kLentLane = 0;
constexpr int32_t kMaxLane = (1 << 30) - 1;
// Markers in this lane are switched off.
constexpr int32_t kOffLane = kMaxLane + 1;

// Stamps as a marker hands them over.
struct Stamps {
  const int32_t* triples;
  size_t count;
  int32_t lane;
  Source source;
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
