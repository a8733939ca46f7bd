// A bounded buffer of timestamps with any number of writers and readers.
#ifndef LAYERCLOCK_RECORDER_H_
#define LAYERCLOCK_RECORDER_H_

#include <atomic>
#include <cstdint>
#include <vector>

#include "recorder_api.h"

namespace layerclock {

struct Record {
  int64_t time;  // nanoseconds on steady_clock
  int32_t channel;
  int32_t site;
  int32_t tag;
  int32_t lane;
  int32_t source;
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

  void Write(const int32_t* stamps, size_t count, int32_t lane, int32_t source) noexcept;

  // Copies what has been written from position `start` on. Consumes nothing.
  Reading Read(uint64_t start) const;

  // The position of the next record.
  uint64_t Position() const noexcept { return head_.load(std::memory_order_relaxed); }

 private:
  // A seqlock: `version` is 2p + 1 while position p is being written and 2p + 2 afterwards.
  struct Slot {
    std::atomic<uint64_t> version;
    std::atomic<int64_t> time;
    std::atomic<int32_t> channel, site, tag;
    std::atomic<uint32_t> lane_and_source;
  };

  alignas(64) std::atomic<uint64_t> head_;
  alignas(64) Slot slots_[kCapacity];
};

// The largest lane that a record can hold.
constexpr int32_t kMaxLane = (1 << 30) - 1;

// The one recorder of this process.
Recorder& ProcessRecorder() noexcept;

}  // namespace layerclock

#endif  // LAYERCLOCK_RECORDER_H_
