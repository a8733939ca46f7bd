#include "recorder.h"

#include <algorithm>

namespace layerclock {
namespace {

// Static storage starts as zeros, and its pages cost nothing until they are written.
Recorder process_recorder;

}  // namespace

Recorder& ProcessRecorder() noexcept { return process_recorder; }

uint64_t Recorder::Write(Stamps stamps, int32_t stream, Fault fault) noexcept {
  // Each field is released, so a reader that sees it also sees the odd version stored before it.
  constexpr auto release = std::memory_order_release;
  const int64_t now = Now();
  const uint64_t first = head_.fetch_add(stamps.count, std::memory_order_relaxed);
  for (uint64_t position = first; position < first + stamps.count; ++position) {
    const int32_t* stamp = stamps.triples + (position - first) * kStampSize;
    Slot& slot = slots_[position % kCapacity];
    slot.version.store(2 * position + 1, std::memory_order_relaxed);
    slot.time.store(position == first ? now : Now(), release);
    slot.channel.store(stamp[0], release);
    slot.code.store(stamp[1], release);
    slot.tag.store(stamp[2], release);
    slot.thread_id.store(stamps.thread_id, release);
    slot.execution.store(stamps.execution, release);
    slot.stream.store(stream, release);
    slot.fault.store(fault, release);
    slot.version.store(2 * position + 2, release);
  }
  return first;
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
    const Record record{slot.time.load(acquire),
                        slot.channel.load(acquire),
                        slot.code.load(acquire),
                        slot.tag.load(acquire),
                        slot.thread_id.load(acquire),
                        slot.execution.load(acquire),
                        {0, 0, slot.stream.load(acquire), slot.fault.load(acquire)}};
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
