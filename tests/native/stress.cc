// Several writers and a reader on the recorder and the device clock, for the sanitizers to watch.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "device_clock.h"
#include "recorder.h"

extern "C" layerclock::cuda::Stream fake_stream(int device);
extern "C" int64_t fake_count(const char* name);

// What this thread does at its next allocation. It is a way to stop a read half-way.
thread_local std::function<void()>* at_next_allocation = nullptr;

void* operator new(size_t bytes) {
  if (auto* action = std::exchange(at_next_allocation, nullptr)) (*action)();
  return std::malloc(bytes);
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* pointer) noexcept { std::free(pointer); }
void operator delete(void* pointer, size_t) noexcept { std::free(pointer); }

namespace layerclock {
namespace {

constexpr int kWriters = 4;            // the odd ones write on a stream
constexpr int32_t kMarkers = 150'000;  // each: enough to go round the ring several times

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

void WriteAll(int32_t thread_id) {
  DeviceClock& clock = ProcessDeviceClock();
  const int32_t stream = thread_id % 2 ? clock.NumberOf(fake_stream(0)) : 0;
  for (int32_t i = 0; i < kMarkers; ++i) {
    const int32_t triples[] = {thread_id, 2 * i, -2 * i, thread_id, 2 * i + 1, -2 * i - 1};
    const Stamps stamps{triples, 2, thread_id, kGraph};
    if (stream == 0) {
      ProcessRecorder().Write(stamps);
    } else {
      clock.Assign(stream, thread_id, false);
      clock.Write(stamps, stream);
    }
  }
}

void WriteDuringARead() {
  DeviceClock& clock = ProcessDeviceClock();
  const auto mark = [&clock] {
    const int32_t triple[] = {1, 0, 0};
    clock.Write({triple, 1, 1, kGraph}, clock.NumberOf(fake_stream(0)));
  };
  bool interrupted = false;
  std::function<void()> mark_from_another_thread = [&] {
    auto marker = std::async(std::launch::async, mark);
    Require(marker.wait_for(std::chrono::seconds(30)) == std::future_status::ready,
            "a marker does not wait for a read");
    interrupted = true;
  };
  const uint64_t start = ProcessRecorder().Position();
  mark();
  at_next_allocation = &mark_from_another_thread;
  clock.Read(start);
  Require(interrupted, "the read was stopped half-way");
}

void Run() {
  std::atomic<int> writing{kWriters};
  std::vector<std::thread> writers;
  for (int32_t thread_id = 1; thread_id <= kWriters; ++thread_id) {
    writers.emplace_back([&writing, thread_id] { WriteAll(thread_id), --writing; });
  }

  uint64_t position = 0, read = 0, lost = 0;
  std::vector<int32_t> next_site(kWriters + 1);
  for (int turn = 0; writing > 0 || position < ProcessRecorder().Position(); ++turn) {
    // Falling behind once makes the writers overwrite what is being read.
    while (turn == 1 && writing > 0 &&
           ProcessRecorder().Position() < position + Recorder::kCapacity + 100) {
      std::this_thread::yield();
    }
    if (turn % 16 == 15) ProcessDeviceClock().Release();
    ProcessDeviceClock().Harvest();
    const Reading reading = ProcessDeviceClock().Read(position);
    for (const Record& record : reading.records) {
      Require(record.channel == record.thread_id && record.tag == -record.code,
              "no record is torn");
      Require(record.code >= next_site[record.thread_id], "a writer's records keep their order");
      Require((record.device.stream != 0) == (record.thread_id % 2),
              "only a stream gives device times");
      next_site[record.thread_id] = record.code + 1;
    }
    position = reading.next, read += reading.records.size(), lost += reading.lost;
  }
  for (std::thread& writer : writers) writer.join();

  ProcessDeviceClock().Release();
  Require(read > 0 && read + lost == uint64_t{2} * kWriters * kMarkers, "all is read or counted");
  Require(fake_count("live events") == 0 && fake_count("misuse") == 0,
          "no event is left or misused");
  std::printf("%lu records read, %lu lost\n", read, lost);
}

}  // namespace
}  // namespace layerclock

int main() {
  layerclock::Run();
  layerclock::WriteDuringARead();
}
