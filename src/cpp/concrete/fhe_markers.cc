// Receives the trace messages of a Concrete circuit, and turns layerclock's own into records.
//
// Loaded with RTLD_GLOBAL, its `memref_trace_message` is found before that of Concrete's runtime.
#include <atomic>
#include <charconv>
#include <string_view>

#include "../recorder/recorder_api.h"

namespace layerclock {
namespace {

using Printer = void (*)(char*, uint32_t);

constexpr std::string_view kPrefix = "layerclock marker ";

std::atomic<const RecorderApi*> recorder{nullptr};
std::atomic<Printer> printer{nullptr};

// A circuit runs on the thread that calls it. With no circuit, as in a simulation, none writes.
struct Circuit {
  const int32_t* stamps;  // one for each marker
  size_t markers;
  int32_t thread_id;
};
thread_local Circuit circuit{};

void Mark(size_t marker) {
  if (marker >= circuit.markers) return;
  recorder.load()->write({circuit.stamps + kStampSize * marker, 1, circuit.thread_id, kFhe});
}

}  // namespace

LAYERCLOCK_EXPORT void layerclock_attach_fhe(const RecorderApi* api, Printer original) {
  recorder = api;
  printer = original;
}

// Says what this thread's markers stand for from now on, and writes marker 0.
LAYERCLOCK_EXPORT void layerclock_set_stamps(const int32_t* stamps, size_t markers,
                                             int32_t thread_id) {
  circuit = {stamps, markers, thread_id};
  Mark(0);
}

LAYERCLOCK_EXPORT void memref_trace_message(char* text, uint32_t length) {
  const std::string_view message(text, length);
  if (message.substr(0, kPrefix.size()) != kPrefix) {
    if (const Printer print = printer.load()) print(text, length);
    return;
  }
  size_t marker = circuit.markers;
  std::from_chars(text + kPrefix.size(), text + length, marker);
  Mark(marker);
}

}  // namespace layerclock
