#include "device_clock.h"

#include <new>
#include <utility>

#include "timeline.h"

namespace layerclock {
namespace {

// In this long, clocks drift apart by less than it takes to launch a kernel.
constexpr int64_t kCalibrationInterval = 20'000'000;

// Constant-initialised, so its pages cost nothing until a marker runs on a stream.
DeviceClock process_device_clock;

}  // namespace

// What the streams of one context share.
struct DeviceClock::Context {
  explicit Context(cuda::Context context) noexcept : handle(context) {
    const cuda::InContext in_context(handle);
    const cuda::BesideCaptures beside_captures;
    if (!in_context.ok() ||
        cuda::LoadDriver()->create_stream(&idle_stream, cuda::kNonBlocking) != cuda::kSuccess) {
      idle_stream = nullptr;
    }
  }

  const cuda::Context handle;
  cuda::Stream idle_stream = nullptr;  // it gets no work, so an event on it runs at once
  EventPool pool;
};

struct DeviceClock::Stream {
  const int32_t number;
  const cuda::Stream handle;
  Context& context;
  std::atomic<int32_t> thread_id{kUnknownThread};
  std::atomic<bool> shared{false};
  std::atomic<int64_t> next_calibration{0};
  EventStack queued{};

  // The harvest's own.
  PooledEvent* pending = nullptr;  // oldest first
  Timeline timeline{};

  void AppendQueuedToPending() noexcept {
    PooledEvent** end = &pending;
    while (*end != nullptr) end = &(*end)->next;
    for (PooledEvent* event = queued.TakeAll(); event != nullptr;) {
      PooledEvent* const older = std::exchange(event->next, *end);
      *end = std::exchange(event, older);
    }
  }

  // Sets `event` to one that has been queued on `target`, a stream of the same context.
  Fault Record(cuda::Stream target, PooledEvent*& event) noexcept {
    if (const Fault fault = context.pool.Take(event)) return fault;
    event->queued = Now();
    event->count = 0;
    if (cuda::LoadDriver()->record_event(event->handle, target) == cuda::kSuccess) return kPending;
    context.pool.Give(event);
    return kDriverError;
  }

  // A stream that is never idle says nothing of how its clock relates to the host's. Without this,
  // each such stream would drift on its own, and with it the rows that span two GPUs.
  void CalibrateIfDue() noexcept {
    const int64_t now = Now();
    if (context.idle_stream == nullptr || now < next_calibration) return;
    next_calibration = now + kCalibrationInterval;
    PooledEvent* event;
    if (Record(context.idle_stream, event) == kPending) queued.Push(event);
  }

  Fault QueueMarker(PooledEvent*& event) noexcept {
    if (shared) return kSharedStream;
    const cuda::InContext in_context(context.handle);
    if (!in_context.ok()) return kDriverError;

    // A captured event would become a node of the graph, and could not be queried.
    int capturing = 0;
    const cuda::Result result = cuda::LoadDriver()->capture_status(handle, &capturing);
    if (result == cuda::kImplicitCapture) return kCapturing;
    if (result != cuda::kSuccess) return kDriverError;
    if (capturing != 0) return kCapturing;

    CalibrateIfDue();
    return Record(handle, event);
  }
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
  cuda::Context wanted = nullptr;
  if (driver == nullptr || driver->context_of_stream(handle, &wanted) != cuda::kSuccess) {
    return kUnreachableStream;
  }
  Context* context = nullptr;
  while (true) {
    int32_t known = 0, next = kUnreachableStream + 1;
    ForEachStream([&](Stream& stream) {
      if (stream.context.handle == wanted) context = &stream.context;
      if (stream.context.handle == wanted && stream.handle == handle) known = stream.number;
      ++next;
    });
    if (known != 0) return known;
    if (next == kMaxStreams) return kUnreachableStream;
    if (context == nullptr) context = new (std::nothrow) Context(wanted);
    Stream* const added = context ? new (std::nothrow) Stream{next, handle, *context} : nullptr;
    if (added == nullptr) return kUnreachableStream;
    Stream* none = nullptr;
    if (streams_[next].compare_exchange_strong(none, added)) return next;
    delete added;  // another thread took the number, perhaps for this very stream
  }
}

bool DeviceClock::Knows(int32_t stream) const noexcept {
  return stream == kUnreachableStream || (stream > 0 && stream < kMaxStreams && streams_[stream]);
}

void DeviceClock::Assign(int32_t number, int32_t thread_id, bool shared) noexcept {
  if (thread_id != kUnknownThread) last_thread_.store(thread_id, std::memory_order_relaxed);
  if (Stream* stream = streams_[number]) {
    stream->shared = shared;
    stream->thread_id = thread_id;
  }
}

void DeviceClock::Write(Stamps stamps, int32_t number) noexcept {
  Stream* stream = streams_[number];
  if (stamps.thread_id == kUnknownThread && stream != nullptr) stamps.thread_id = stream->thread_id;
  if (stamps.thread_id == kUnknownThread) stamps.thread_id = LastThread();
  if (stamps.count == 0 || stamps.thread_id == kSwitchedOff) return;

  PooledEvent* event = nullptr;
  const Fault fault = stream == nullptr ? kDriverError : stream->QueueMarker(event);
  const uint64_t first = ProcessRecorder().Write(stamps, number, fault);
  if (fault == kPending) {
    event->position = first;
    event->count = stamps.count;
    stream->queued.Push(event);
  }
}

void DeviceClock::Harvest() noexcept {
  const std::lock_guard lock(harvest_mutex_);
  ForEachStream([this](Stream& stream) { Harvest(stream); });
}

void DeviceClock::Harvest(Stream& stream) noexcept {
  stream.AppendQueuedToPending();
  if (stream.pending == nullptr) return;
  const cuda::InContext in_context(stream.context.handle);
  const cuda::BesideCaptures beside_captures;
  while (stream.pending != nullptr) {
    const PooledEvent oldest = *stream.pending;
    const cuda::Result result = cuda::LoadDriver()->query_event(oldest.handle);
    if (result == cuda::kNotReady) break;
    PooledEvent* finished = std::exchange(stream.pending, oldest.next);
    DeviceTime time{0, 0, stream.number, kNoFault};
    if (result != cuda::kSuccess || !stream.timeline.Measure(finished, time)) {
      time.fault = kDriverError;
    }
    Settle(oldest, time);
    if (finished != nullptr) stream.context.pool.Give(finished);
  }
}

void DeviceClock::Settle(const PooledEvent& event, DeviceTime time) noexcept {
  for (uint64_t position = event.position; position < event.position + event.count; ++position) {
    Slot& slot = slots_[position % Recorder::kCapacity];
    if (slot.end <= position) slot = {position + 1, time};  // else the ring has come round
  }
}

Reading DeviceClock::Read(uint64_t start) {
  const std::lock_guard lock(harvest_mutex_);
  Reading reading = ProcessRecorder().Read(start);
  uint64_t position = reading.next - reading.records.size();
  for (Record& record : reading.records) {
    const Slot& slot = slots_[position++ % Recorder::kCapacity];
    if (record.device.fault == kPending && slot.end == position) record.device = slot.time;
  }
  return reading;
}

void DeviceClock::Release() noexcept {
  const std::lock_guard lock(harvest_mutex_);
  ForEachStream([this](Stream& stream) {
    EventPool& pool = stream.context.pool;
    stream.AppendQueuedToPending();
    while (stream.pending != nullptr) {
      Settle(*stream.pending, {0, 0, stream.number, kDriverError});
      pool.Give(std::exchange(stream.pending, stream.pending->next));
    }
    if (PooledEvent* anchor = stream.timeline.Reset()) pool.Give(anchor);
    stream.next_calibration = 0;
    const cuda::InContext in_context(stream.context.handle);
    const cuda::BesideCaptures beside_captures;
    pool.Destroy();
  });
}

}  // namespace layerclock
