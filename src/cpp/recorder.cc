#include "recorder.h"

#include <algorithm>
#include <chrono>

namespace layerclock {
namespace {

// Static storage starts as zeros, and its pages cost nothing until they are written.
Recorder process_recorder;

int64_t Now() noexcept {
  const auto since_epoch = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

}  // namespace

Recorder& ProcessRecorder() noexcept { return process_recorder; }

void Recorder::Write(const int32_t* stamps, size_t count, int32_t lane, int32_t source) noexcept {
  // Each field is released, so a reader that sees it also sees the odd version stored before it.
  constexpr auto release = std::memory_order_release;
  uint64_t position = head_.fetch_add(count, std::memory_order_relaxed);
  for (; count > 0; --count, ++position, stamps += kStampSize) {
    Slot& slot = slots_[position % kCapacity];
    slot.version.store(2 * position + 1, std::memory_order_relaxed);
    slot.time.store(Now(), release);
    slot.channel.store(stamps[0], release);
    slot.site.store(stamps[1], release);
    slot.tag.store(stamps[2], release);
    slot.lane_and_source.store(static_cast<uint32_t>(lane) << 2 | source, release);
    slot.version.store(2 * position + 2, release);
  }
}

Reading Recorder::Read(uint64_t start) const {
  constexpr auto acquire = std::memory_order_acquire;
  const uint64_t head = Position();
  const uint64_t oldest = head > kCapacity ? head - kCapacity : 0;
  start = std::min(start, head);

  Reading reading{{}, std::max(start, oldest), 0};
  reading.records.reserve(head - reading.next);
  for (; reading.next < head; ++reading.next) {
    const Slot& slot = slots_[reading.next % kCapacity];
    const uint64_t finished = 2 * reading.next + 2;
    if (slot.version.load(acquire) < finished) break;  // its writer is still at work
    const uint32_t packed = slot.lane_and_source.load(acquire);
    const Record record{slot.time.load(acquire),           slot.channel.load(acquire),
                        slot.site.load(acquire),           slot.tag.load(acquire),
                        static_cast<int32_t>(packed >> 2), static_cast<int32_t>(packed & 3)};
    if (slot.version.load(acquire) == finished) {
      reading.records.push_back(record);
    } else {
      reading.records.clear();  // overtaken by a writer: keep only what follows the gap
    }
  }
  reading.lost = reading.next - start - reading.records.size();
  return reading;
}

}  // namespace layerclock
