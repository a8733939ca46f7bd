// Receives the trace messages of a Concrete circuit, and turns layerclock's own into records.
//
// Loaded with RTLD_GLOBAL, its `memref_trace_message` is found before that of Concrete's runtime.
#include <atomic>
#include <charconv>
#include <string_view>

#include "recorder_api.h"

namespace layerclock {
namespace {

using Printer = void (*)(char*, uint32_t);

constexpr std::string_view kPrefix = "layerclock marker ";

std::atomic<const RecorderApi*> recorder{nullptr};
std::atomic<Printer> printer{nullptr};

// A circuit runs on the thread that calls it. With no route, as in a simulation, none writes.
struct Route {
  const int32_t* stamps;  // one for each marker
  size_t markers;
  int32_t lane;
};
thread_local Route route{};

void Mark(size_t marker) {
  if (marker >= route.markers) return;
  recorder.load()->write({route.stamps + kStampSize * marker, 1, route.lane, kFhe});
}

}  // namespace

LAYERCLOCK_EXPORT void layerclock_attach_fhe(const RecorderApi* api, Printer original) {
  recorder = api;
  printer = original;
}

// Says what this thread's markers stand for from now on, and writes marker 0.
LAYERCLOCK_EXPORT void layerclock_route(const int32_t* stamps, size_t markers, int32_t lane) {
  route = {stamps, markers, lane};
  Mark(0);
}

LAYERCLOCK_EXPORT void memref_trace_message(char* text, uint32_t length) {
  const std::string_view message(text, length);
  if (message.substr(0, kPrefix.size()) != kPrefix) {
    if (const Printer print = printer.load()) print(text, length);
    return;
  }
  size_t marker = route.markers;
  std::from_chars(text + kPrefix.size(), text + length, marker);
  Mark(marker);
}

}  // namespace layerclock
