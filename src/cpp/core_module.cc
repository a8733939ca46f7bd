// layerclock._core: the recorder as Python sees it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "recorder.h"

namespace py = pybind11;

namespace layerclock {
namespace {

constexpr RecorderApi kApi{[](const int32_t* stamps, size_t count, int32_t lane, int32_t source) {
  ProcessRecorder().Write(stamps, count, lane, source);
}};

void Write(const std::vector<int32_t>& stamps, int32_t lane) {
  if (stamps.size() % kStampSize != 0) {
    throw py::value_error("stamps must be whole (channel, site, tag) triples");
  }
  ProcessRecorder().Write(stamps.data(), stamps.size() / kStampSize, lane, kEager);
}

py::tuple Read(uint64_t start) {
  const Reading reading = ProcessRecorder().Read(start);
  const py::array_t<Record> records(reading.records.size(), reading.records.data());
  return py::make_tuple(records, reading.next, reading.lost);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  PYBIND11_NUMPY_DTYPE(Record, time, channel, site, tag, lane, source);
  module.attr("CAPACITY") = Recorder::kCapacity;
  module.attr("MAX_LANE") = kMaxLane;
  module.attr("WARM_UP_SITE") = kWarmUpSite;
  module.attr("API_ADDRESS") = reinterpret_cast<uintptr_t>(&kApi);
  module.def("write", &Write, py::arg("stamps"), py::arg("lane"));
  module.def("read", &Read, py::arg("start"));
  module.def("position", [] { return ProcessRecorder().Position(); });
}

}  // namespace layerclock
