#include "device_clock.h"

#include <algorithm>
#include <cmath>
#include <new>

namespace layerclock {
namespace {

// An elapsed time is a float, which up to this age of the anchor resolves 0.1 µs.
constexpr float kAnchorMilliseconds = 1000;

// The device's clock is taken to gain on the host's by at most one part in this many.
constexpr int64_t kDrift = 10'000;

// Constant-initialised, so its pages cost nothing until a marker runs on a stream.
DeviceClock process_device_clock;

// Turns one stream's finished events into times, in the order in which they were queued.
class Timeline {
 public:
  // `event` is a list of one. It is swapped for the old anchor if it becomes the new one.
  bool Measure(Events& event, DeviceTime& result) {
    const int64_t queued = event.front().queued;
    float milliseconds = 0;
    if (anchor.empty()) {
      anchor_time_ = latest_ = queued;
      offset_ = 0;
    } else if (cuda::LoadDriver()->elapsed_milliseconds(&milliseconds, anchor.front().handle,
                                                        event.front().handle) != cuda::kSuccess) {
      return false;
    }
    result.time = anchor_time_ + std::llround(milliseconds * 1e6);
    if (anchor.empty() || milliseconds > kAnchorMilliseconds) {
      anchor.swap(event);
      anchor_time_ = result.time;
    }
    // No event runs before it is queued, and on an idle stream it runs at once. So the least
    // offset that keeps every event after its queueing is the true one, with no need to wait.
    offset_ = std::max(offset_ - (result.time - latest_) / kDrift, queued - result.time);
    latest_ = result.time;
    result.offset = offset_;
    return true;
  }

  Events anchor;

 private:
  int64_t anchor_time_ = 0, latest_ = 0, offset_ = 0;
};

}  // namespace

struct DeviceClock::Stream {
  int32_t number;
  cuda::Stream handle;
  cuda::Context context;
  EventPool* pool;
  std::atomic<int32_t> lane{kLentLane};
  std::atomic<bool> shared{false};
  Events pending{};
  Timeline timeline{};
};

DeviceClock& ProcessDeviceClock() noexcept { return process_device_clock; }

template <typename Visitor>
void DeviceClock::ForEachStream(Visitor visit) {
  for (int32_t number = kUnreachableStream + 1; number < kMaxStreams; ++number) {
    Stream* stream = streams_[number].load(std::memory_order_acquire);
    if (stream == nullptr) return;
    visit(*stream);
  }
}

int32_t DeviceClock::NumberOf(cuda::Stream handle) noexcept {
  const cuda::Driver* driver = cuda::LoadDriver();
  cuda::Context context = nullptr;
  if (driver == nullptr || driver->context_of_stream(handle, &context) != cuda::kSuccess) {
    return kUnreachableStream;
  }
  const std::lock_guard lock(mutex_);
  int32_t known = 0, next = kUnreachableStream + 1;
  EventPool* pool = nullptr;
  ForEachStream([&](const Stream& stream) {
    if (stream.context == context) pool = stream.pool;
    if (stream.context == context && stream.handle == handle) known = stream.number;
    ++next;
  });
  if (known != 0) return known;
  if (next == kMaxStreams) return kUnreachableStream;
  try {
    streams_[next] = new Stream{next, handle, context, pool ? pool : new EventPool};
    return next;
  } catch (const std::bad_alloc&) {
    return kUnreachableStream;
  }
}

bool DeviceClock::Knows(int32_t stream) const noexcept {
  return stream == kUnreachableStream || (stream > 0 && stream < kMaxStreams && streams_[stream]);
}

void DeviceClock::Lend(int32_t number, int32_t lane, bool shared) noexcept {
  if (lane != kLentLane) lent_lane_.store(lane, std::memory_order_relaxed);
  if (Stream* stream = streams_[number]) {
    stream->shared = shared;
    stream->lane = lane;
  }
}

void DeviceClock::Write(Stamps stamps, int32_t number) noexcept {
  Stream* stream = streams_[number];
  if (stamps.lane == kLentLane && stream != nullptr) stamps.lane = stream->lane;
  if (stamps.lane == kLentLane) stamps.lane = LentLane();
  if (stamps.count == 0 || stamps.lane == kOffLane) return;

  Events event;
  const Fault fault = stream == nullptr ? kDriverError : Queue(*stream, event);
  const std::lock_guard lock(mutex_);
  const uint64_t first = ProcessRecorder().Write(stamps);
  used_ = true;
  for (uint64_t position = first; position < first + stamps.count; ++position) {
    slots_[position % Recorder::kCapacity] = {position + 1, {0, 0, number, fault}};
  }
  if (fault == kPending) {
    event.front().position = first;
    event.front().count = stamps.count;
    stream->pending.splice(stream->pending.end(), event);
  }
}

Fault DeviceClock::Queue(Stream& stream, Events& event) noexcept {
  if (stream.shared) return kSharedStream;
  const cuda::Driver& driver = *cuda::LoadDriver();
  const cuda::InContext in_context(stream.context);
  if (!in_context.ok()) return kDriverError;

  // A captured event would become a node of the graph, and could not be queried.
  int capturing = 0;
  const cuda::Result result = driver.capture_status(stream.handle, &capturing);
  if (result == cuda::kImplicitCapture) return kCapturing;
  if (result != cuda::kSuccess) return kDriverError;
  if (capturing != 0) return kCapturing;

  if (const Fault fault = stream.pool->Take(event)) return fault;
  event.front().queued = Now();
  if (driver.record_event(event.front().handle, stream.handle) == cuda::kSuccess) return kPending;
  stream.pool->Give(event);
  return kDriverError;
}

void DeviceClock::Harvest() noexcept {
  const std::lock_guard lock(harvest_mutex_);
  ForEachStream([this](Stream& stream) { Harvest(stream); });
}

void DeviceClock::Harvest(Stream& stream) noexcept {
  Events pending;
  {
    const std::lock_guard lock(mutex_);
    pending.swap(stream.pending);
  }
  if (pending.empty()) return;
  const cuda::InContext in_context(stream.context);
  const cuda::BesideCaptures beside_captures;
  while (!pending.empty()) {
    const PooledEvent oldest = pending.front();
    const cuda::Result result = cuda::LoadDriver()->query_event(oldest.handle);
    if (result == cuda::kNotReady) break;
    Events finished;
    finished.splice(finished.end(), pending, pending.begin());
    DeviceTime time{0, 0, stream.number, kNoFault};
    if (result != cuda::kSuccess || !stream.timeline.Measure(finished, time)) {
      time.fault = kDriverError;
    }
    Settle(oldest, time);
    stream.pool->Give(finished);
  }
  const std::lock_guard lock(mutex_);
  stream.pending.splice(stream.pending.begin(), pending);
}

void DeviceClock::Settle(const PooledEvent& event, DeviceTime time) noexcept {
  const std::lock_guard lock(mutex_);
  for (uint64_t position = event.position; position < event.position + event.count; ++position) {
    Slot& slot = slots_[position % Recorder::kCapacity];
    if (slot.end == position + 1) slot.time = time;  // else the recorder has overwritten it
  }
}

Reading DeviceClock::Read(uint64_t start) {
  const std::lock_guard lock(mutex_);
  Reading reading = ProcessRecorder().Read(start);
  if (!used_) return reading;
  uint64_t position = reading.next - reading.records.size();
  for (Record& record : reading.records) {
    const Slot& slot = slots_[position % Recorder::kCapacity];
    if (slot.end == ++position) record.device = slot.time;
  }
  return reading;
}

void DeviceClock::Release() noexcept {
  const std::lock_guard harvest_lock(harvest_mutex_);
  ForEachStream([this](Stream& stream) {
    Events pending;
    {
      const std::lock_guard lock(mutex_);
      pending.swap(stream.pending);
    }
    for (const PooledEvent& event : pending) Settle(event, {0, 0, stream.number, kDriverError});
    stream.pool->Give(pending);
    stream.pool->Give(stream.timeline.anchor);
    const cuda::InContext in_context(stream.context);
    const cuda::BesideCaptures beside_captures;
    stream.pool->Destroy();
  });
}

}  // namespace layerclock
