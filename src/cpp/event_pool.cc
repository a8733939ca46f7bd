#include "event_pool.h"

#include <new>

namespace layerclock {

Fault EventPool::Take(Events& events) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (!free_.empty()) {
      events.splice(events.end(), free_, free_.begin());
      return kNoFault;
    }
    if (size_ == kCapacity) return kPoolExhausted;
    try {
      events.emplace_back();
    } catch (const std::bad_alloc&) {
      return kPoolExhausted;
    }
    ++size_;
  }
  const cuda::BesideCaptures beside_captures;
  if (cuda::LoadDriver()->create_event(&events.back().handle, /*flags=*/0) == cuda::kSuccess) {
    return kNoFault;
  }
  events.pop_back();
  const std::lock_guard lock(mutex_);
  --size_;
  return kDriverError;
}

void EventPool::Give(Events& events) noexcept {
  const std::lock_guard lock(mutex_);
  free_.splice(free_.begin(), events);
}

void EventPool::Destroy() noexcept {
  Events unused;
  {
    const std::lock_guard lock(mutex_);
    unused.swap(free_);
    size_ -= unused.size();
  }
  for (const PooledEvent& event : unused) cuda::LoadDriver()->destroy_event(event.handle);
}

}  // namespace layerclock
