// Prints the nanoseconds of a bare clock reading, and of recording a marker. Built by scaling.py.
#include <algorithm>
#include <cstdio>
#include <vector>

#include "recorder.h"

using namespace layerclock;

template <typename Function>
double NanosecondsEach(Function function) {
  constexpr int kCalls = 1 << 20;  // four times round the ring
  const int64_t start = Now();
  for (int i = 0; i < kCalls; ++i) function();
  return static_cast<double>(Now() - start) / kCalls;
}

int main() {
  const int32_t stamp[] = {1, 2, 3};
  std::vector<double> bare, marker;
  for (int round = 0; round < 21; ++round) {
    bare.push_back(NanosecondsEach(Now));
    marker.push_back(NanosecondsEach([&] { ProcessRecorder().Write({stamp, 1, 1, kGraph}); }));
  }
  for (std::vector<double>* times : {&bare, &marker}) {
    std::sort(times->begin(), times->end());
    std::printf("%f ", (*times)[times->size() / 2]);
  }
}
