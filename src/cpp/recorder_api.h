// What the recorder offers to the marker op, which lives in another shared library.
#ifndef LAYERCLOCK_RECORDER_API_H_
#define LAYERCLOCK_RECORDER_API_H_

#include <cstddef>
#include <cstdint>

namespace layerclock {

// Who wrote a record, and so how the step was really executed.
enum Source : int32_t { kEager = 0, kGraph = 1, kXla = 2 };

// A marker holds one or more stamps, each a (channel, site, tag) triple. The recorder does not
// interpret them; `_results/sites.py` does.
constexpr size_t kStampSize = 3;

// The site that says "a compiler has just run", so the step it ran for is warm-up.
constexpr int32_t kWarmUpSite = -1;

struct RecorderApi {
  // Writes a record for each of `count` stamps. Never blocks, allocates or throws.
  void (*write)(const int32_t* stamps, size_t count, int32_t lane, int32_t source);
};

}  // namespace layerclock

#endif  // LAYERCLOCK_RECORDER_API_H_
