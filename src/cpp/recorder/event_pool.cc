#include "event_pool.h"

#include <new>
#include <utility>

namespace layerclock {

Fault EventPool::Take(PooledEvent*& event) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (free_ == nullptr) free_ = returned_.TakeAll();
    if (free_ != nullptr) {
      event = std::exchange(free_, free_->next);
      return kNoFault;
    }
    event = size_ < kCapacity ? new (std::nothrow) PooledEvent : nullptr;
    if (event == nullptr) return kPoolExhausted;
    ++size_;
  }
  const cuda::BesideCaptures beside_captures;
  if (cuda::LoadDriver()->create_event(&event->handle, /*flags=*/0) == cuda::kSuccess) {
    return kNoFault;
  }
  delete std::exchange(event, nullptr);
  --size_;
  return kDriverError;
}

void EventPool::Destroy() noexcept {
  std::unique_lock lock(mutex_);
  PooledEvent* const unused[] = {std::exchange(free_, nullptr), returned_.TakeAll()};
  lock.unlock();
  for (PooledEvent* event : unused) {
    for (; event != nullptr; --size_) {
      cuda::LoadDriver()->destroy_event(event->handle);
      delete std::exchange(event, event->next);
    }
  }
}

}  // namespace layerclock
