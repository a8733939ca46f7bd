// The CUDA events of one context. They are made as needed and then reused.
#ifndef LAYERCLOCK_EVENT_POOL_H_
#define LAYERCLOCK_EVENT_POOL_H_

#include <cstdint>
#include <list>
#include <mutex>

#include "cuda_driver.h"
#include "recorder.h"

namespace layerclock {

// An event, and the marker that it stands for while it is in use.
struct PooledEvent {
  cuda::Event handle = nullptr;
  int64_t queued = 0;  // on the host's clock, just before it was
  uint64_t position = 0;
  size_t count = 0;
};

// Events move from list to list by splicing, which allocates nothing.
using Events = std::list<PooledEvent>;

// The pool's context must be current for `Take` and `Destroy`.
class EventPool {
 public:
  static constexpr size_t kCapacity = size_t{1} << 16;

  // Adds an event to `events`, or says why it cannot.
  Fault Take(Events& events) noexcept;

  // Takes all of `events` back.
  void Give(Events& events) noexcept;

  // Destroys the events that are not in use.
  void Destroy() noexcept;

 private:
  std::mutex mutex_;
  Events free_;
  size_t size_ = 0;
};

}  // namespace layerclock

#endif  // LAYERCLOCK_EVENT_POOL_H_
