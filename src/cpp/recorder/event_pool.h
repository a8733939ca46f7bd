// The CUDA events of one context. They are made as needed and then reused.
#ifndef LAYERCLOCK_EVENT_POOL_H_
#define LAYERCLOCK_EVENT_POOL_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "cuda_driver.h"
#include "recorder.h"

namespace layerclock {

// An event, and while it is in use, the records that it gives a time to.
struct PooledEvent {
  cuda::Event handle = nullptr;
  int64_t queued = 0;  // on the host's clock, just before it was
  uint64_t position = 0;
  size_t count = 0;
  PooledEvent* next = nullptr;
};

// Hands events between markers and the harvest with no lock, so that neither waits for the other.
class EventStack {
 public:
  void Push(PooledEvent* event) noexcept {
    event->next = top_.load(std::memory_order_relaxed);
    while (!top_.compare_exchange_weak(event->next, event, std::memory_order_release,
                                       std::memory_order_relaxed)) {
    }
  }

  // The newest comes first.
  PooledEvent* TakeAll() noexcept { return top_.exchange(nullptr, std::memory_order_acquire); }

 private:
  std::atomic<PooledEvent*> top_{nullptr};
};

// The pool's context must be current for `Take` and `Destroy`.
class EventPool {
 public:
  static constexpr size_t kCapacity = size_t{1} << 16;

  // Sets `event`, or says why it cannot.
  Fault Take(PooledEvent*& event) noexcept;

  void Give(PooledEvent* event) noexcept { returned_.Push(event); }

  // Destroys the events that are not in use.
  void Destroy() noexcept;

 private:
  EventStack returned_;
  std::mutex mutex_;  // guards `free_`; a harvest never takes it
  PooledEvent* free_ = nullptr;
  std::atomic<size_t> size_{0};
};

}  // namespace layerclock

#endif  // LAYERCLOCK_EVENT_POOL_H_
