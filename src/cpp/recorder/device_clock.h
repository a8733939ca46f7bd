// Gives the recorder's records a second time: when a CUDA stream got as far as their marker.
#ifndef LAYERCLOCK_DEVICE_CLOCK_H_
#define LAYERCLOCK_DEVICE_CLOCK_H_

#include <array>
#include <atomic>
#include <mutex>

#include "event_pool.h"
#include "recorder.h"

namespace layerclock {

// Markers share no lock with a harvest or a read, and hold none during a driver call. A full launch
// queue blocks that call, and blocking another GPU's thread as well could deadlock a collective.
class DeviceClock {
 public:
  // Streams are numbered from 1, since 0 is the host. All markers on the first of them fail.
  static constexpr int32_t kUnreachableStream = 1;
  static constexpr int32_t kMaxStreams = 256;

  // The null stream is that of the current context.
  int32_t NumberOf(cuda::Stream handle) noexcept;

  // Queues an event, and writes records that are pending until it is harvested.
  void Write(Stamps stamps, int32_t stream) noexcept;

  // Says whose markers come next on a stream. While it is `shared` they all fail, as the work of
  // several threads would lie between them.
  void Assign(int32_t stream, int32_t thread_id, bool shared) noexcept;

  // The thread that was last assigned a stream, for a marker that expected a GPU and runs
  // elsewhere.
  int32_t LastThread() const noexcept { return last_thread_.load(std::memory_order_relaxed); }

  // Reads the times of the events that have finished. Waits for none.
  void Harvest() noexcept;

  // As `Recorder::Read`, with what is known of the device times.
  Reading Read(uint64_t start);

  // Destroys all events. Pending records fail.
  void Release() noexcept;

  // Whether `stream` is a number that has been given out.
  bool Knows(int32_t stream) const noexcept;

 private:
  struct Context;
  struct Stream;
  struct Slot {
    uint64_t end;  // one past its record's position
    DeviceTime time;
  };

  void Harvest(Stream& stream) noexcept;
  void Settle(const PooledEvent& event, DeviceTime time) noexcept;
  template <typename Visitor>
  void ForEachStream(Visitor visit);

  std::mutex harvest_mutex_;  // guards `slots_`, and the streams' timelines and pending events
  std::array<std::atomic<Stream*>, kMaxStreams> streams_{};  // never freed
  std::atomic<int32_t> last_thread_{kUnknownThread};
  Slot slots_[Recorder::kCapacity]{};  // the times that have been harvested
};

// The one device clock of this process.
DeviceClock& ProcessDeviceClock() noexcept;

}  // namespace layerclock

#endif  // LAYERCLOCK_DEVICE_CLOCK_H_
