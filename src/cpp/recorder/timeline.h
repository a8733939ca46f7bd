// Turns one stream's finished CUDA events into times, and places those on the host's clock.
#ifndef LAYERCLOCK_TIMELINE_H_
#define LAYERCLOCK_TIMELINE_H_

#include <algorithm>
#include <cmath>
#include <utility>

#include "event_pool.h"

namespace layerclock {

class Timeline {
 public:
  // Takes events in the order in which they were queued. If it keeps `event` to measure later ones
  // against, it hands back the one that it kept before, or null.
  bool Measure(PooledEvent*& event, DeviceTime& result) noexcept {
    const int64_t queued = event->queued;
    const bool is_marker = event->count > 0;
    float milliseconds = 0;
    if (anchor_ == nullptr) {
      anchor_time_ = last_queued_ = queued;
      offset_ = 0;
    } else if (cuda::LoadDriver()->elapsed_milliseconds(&milliseconds, anchor_->handle,
                                                        event->handle) != cuda::kSuccess) {
      return false;
    }
    result.time = anchor_time_ + std::llround(milliseconds * 1e6);
    if (anchor_ == nullptr || milliseconds > kAnchorMilliseconds) {
      std::swap(anchor_, event);
      anchor_time_ = result.time;
    }
    // No event runs before it is queued, and on an idle stream it runs at once. So the least
    // offset that keeps every event after its queueing is the true one, with no need to wait.
    offset_ = std::max(offset_ - (queued - last_queued_) / kDrift, queued - result.time);
    last_queued_ = queued;
    // A falling offset must not put a marker before an earlier one.
    if (is_marker) last_marker_ = std::max(last_marker_, result.time + offset_);
    result.offset = last_marker_ - result.time;
    return true;
  }

  // Starts afresh, and hands back the event that it kept, or null.
  PooledEvent* Reset() noexcept { return std::exchange(*this, {}).anchor_; }

 private:
  // An elapsed time is a float, which up to this age of the anchor resolves 0.1 µs.
  static constexpr float kAnchorMilliseconds = 1000;
  // The device's clock is taken to gain on the host's by at most one part in this many.
  static constexpr int64_t kDrift = 10'000;

  PooledEvent* anchor_ = nullptr;
  int64_t anchor_time_ = 0, last_queued_ = 0, offset_ = 0, last_marker_ = 0;
};

}  // namespace layerclock

#endif  // LAYERCLOCK_TIMELINE_H_
