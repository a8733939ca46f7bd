// A fixed piece of work, whose time tells how fast this core is running.
#ifndef LAYERCLOCK_SPEED_PROBE_H_
#define LAYERCLOCK_SPEED_PROBE_H_

#include <algorithm>
#include <cstdint>
#include <limits>

#include "recorder.h"

namespace layerclock {

// Nanoseconds. The sums are independent, so like a real kernel it is slowed by a lower clock rate
// and by a neighbour on the same core. Taking the best round leaves out interrupts.
inline int64_t ProbeSpeed() noexcept {
  constexpr int kRounds = 4, kPasses = 128, kSize = 1024;
  float values[kSize] = {};
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int round = 0; round < kRounds; ++round) {
    const int64_t start = Now();
    for (int pass = 0; pass < kPasses; ++pass) {
      for (float& value : values) value = value * 0.5f + 1.0f;
      asm volatile("" : : "r"(values) : "memory");  // so that no pass is optimised away
    }
    best = std::min(best, Now() - start);
  }
  return best;
}

}  // namespace layerclock

#endif  // LAYERCLOCK_SPEED_PROBE_H_
