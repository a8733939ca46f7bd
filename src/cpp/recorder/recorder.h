// A bounded buffer of timestamps with any number of writers and readers.
#ifndef LAYERCLOCK_RECORDER_H_
#define LAYERCLOCK_RECORDER_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "recorder_api.h"

namespace layerclock {

// Why a marker on a stream has no device time.
enum Fault : int16_t {
  kNoFault,
  kPending,
  kDriverError,
  kPoolExhausted,
  kCapturing,
  kSharedStream
};

// All zeros for a marker on the host.
struct DeviceTime {
  int64_t time;    // nanoseconds on the stream's own timeline
  int64_t offset;  // what to add to place that on steady_clock
  int32_t stream;
  int32_t fault;
};

struct Record {
  int64_t time;  // nanoseconds on steady_clock
  int32_t channel;
  int32_t code;
  int32_t tag;
  int32_t thread_id;
  int32_t execution;
  DeviceTime device;
};

// The records at positions [start + lost, next). They never have a gap.
struct Reading {
  std::vector<Record> records;
  uint64_t next;
  uint64_t lost;
};

// Writers never wait: once the ring is full they overwrite its oldest records, and a reader that
// comes too late learns how many it lost.
class Recorder {
 public:
  static constexpr uint64_t kCapacity = uint64_t{1} << 18;

  // Returns the position of the first record. Stream 0 is the host.
  uint64_t Write(Stamps stamps, int32_t stream = 0, Fault fault = kNoFault) noexcept;

  // Copies what has been written from position `start` on. Consumes nothing.
  Reading Read(uint64_t start) const;

  // The position of the next record.
  uint64_t Position() const noexcept { return head_.load(std::memory_order_relaxed); }

 private:
  // A seqlock: `version` is 2p + 1 while position p is being written and 2p + 2 afterwards.
  struct Slot {
    std::atomic<uint64_t> version;
    std::atomic<int64_t> time;
    std::atomic<int32_t> channel, code, tag, thread_id, stream;
    std::atomic<int16_t> execution, fault;
  };

  alignas(64) std::atomic<uint64_t> head_;
  alignas(64) Slot slots_[kCapacity];
};

// Nanoseconds on steady_clock.
inline int64_t Now() noexcept {
  const auto since_epoch = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

// The one recorder of this process.
Recorder& ProcessRecorder() noexcept;

}  // namespace layerclock

#endif  // LAYERCLOCK_RECORDER_H_
