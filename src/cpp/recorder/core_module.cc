// layerclock._core: the recorder as Python sees it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string_view>

#include "../torch/bindings.h"
#include "device_clock.h"
#include "pauses.h"
#include "recorder.h"
#include "speed_probe.h"

namespace py = pybind11;

namespace layerclock {
namespace {

void WriteOnHost(Stamps stamps) {
  if (stamps.thread_id == kUnknownThread) stamps.thread_id = ProcessDeviceClock().LastThread();
  if (stamps.thread_id != kSwitchedOff) ProcessRecorder().Write(stamps);
}

int32_t NumberOf(void* stream) {
  return ProcessDeviceClock().NumberOf(static_cast<cuda::Stream>(stream));
}

void WriteOnStream(Stamps stamps, void* stream) {
  ProcessDeviceClock().Write(stamps, NumberOf(stream));
}

constexpr RecorderApi kApi{WriteOnHost, WriteOnStream};

int32_t Checked(int32_t stream) {
  if (!ProcessDeviceClock().Knows(stream)) throw py::value_error("no stream has this number");
  return stream;
}

void Write(const std::vector<int32_t>& triples, int32_t thread_id, int32_t stream,
           int16_t execution) {
  if (triples.size() % kStampSize != 0) {
    throw py::value_error("stamps must be whole (channel, code, tag) triples");
  }
  const Stamps stamps{triples.data(), triples.size() / kStampSize, thread_id, Execution{execution}};
  if (stream == 0) {
    ProcessRecorder().Write(stamps);
  } else {
    Checked(stream);
    const py::gil_scoped_release others_may_run;  // a full launch queue blocks the driver
    ProcessDeviceClock().Write(stamps, stream);
  }
}

// One stamp on each channel, from no thread in particular. Even an untimed step writes several.
void WriteToEach(const py::list& channels, int32_t code, int32_t tag) {
  for (const py::handle channel : channels) {
    const int32_t stamp[kStampSize] = {channel.cast<int32_t>(), code, tag};
    ProcessRecorder().Write({stamp, 1, kUnknownThread, kEager});
  }
}

py::tuple ToPython(const Reading& reading) {
  const py::array_t<Record> records(reading.records.size(), reading.records.data());
  return py::make_tuple(records, reading.next, reading.lost);
}

// Waiting for another thread's harvest with the GIL held would stop the markers that Python writes.
Reading Read(uint64_t start, bool harvest) {
  const py::gil_scoped_release others_may_run;
  if (harvest) ProcessDeviceClock().Harvest();
  return ProcessDeviceClock().Read(start);
}

// The records from `start` up to the first whose event has not finished.
py::tuple Harvest(uint64_t start) {
  Reading reading = Read(start, /*harvest=*/true);
  auto& records = reading.records;
  const auto pending = std::find_if(records.begin(), records.end(), [](const Record& record) {
    return record.device.fault == kPending;
  });
  reading.next -= records.end() - pending;
  records.erase(pending, records.end());
  return ToPython(reading);
}

// Ctrl-C can strike as a Python function starts, before any `try` in it. An `__exit__` that is
// called through this method is then called once more, with that exception.
py::object RepeatIfInterrupted(py::function exit) {
  const py::cpp_function method(
      [exit](py::handle self, py::handle kind, py::handle value, py::handle traceback) {
        try {
          exit(self, kind, value, traceback);
        } catch (const py::error_already_set& error) {
          exit(self, error.type(), error.value(), py::none());
          throw;
        }
      });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(method.ptr()));
}

Pauses pauses;

// For `gc.callbacks`. Ctrl-C would be lost if it struck in a callback that is written in Python.
void OnGarbageCollection(std::string_view phase, py::handle) {
  phase == "start" ? pauses.BeginCollection() : pauses.EndCollection();
}

void RunAsPause(py::function work) {
  const Pauses::Own own(pauses);
  work();
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  PYBIND11_NUMPY_DTYPE_EX(Record, time, "time", channel, "channel", code, "code", tag, "tag",
                          thread_id, "thread_id", execution, "execution", device.time,
                          "device_time", device.offset, "offset", device.stream, "stream",
                          device.fault, "fault");
  module.attr("CAPACITY") = Recorder::kCapacity;
  module.attr("MAX_EVENTS") = EventPool::kCapacity;
  module.attr("UNKNOWN_THREAD") = kUnknownThread;
  module.attr("MAX_THREAD_ID") = kMaxThreadId;
  module.attr("SWITCHED_OFF") = kSwitchedOff;
  module.attr("UNREACHABLE_STREAM") = DeviceClock::kUnreachableStream;
  module.attr("WARM_UP_CODE") = kWarmUpCode;
  module.attr("API_ADDRESS") = reinterpret_cast<uintptr_t>(&kApi);
  module.def("write", &Write, py::arg("stamps"), py::arg("thread_id"), py::arg("stream") = 0,
             py::arg("execution") = int16_t{kEager});
  module.def("write_to_each", &WriteToEach);
  module.def("read", [](uint64_t start) { return ToPython(Read(start, /*harvest=*/false)); });
  module.def("harvest", &Harvest);
  module.def("repeat_if_interrupted", &RepeatIfInterrupted);
  module.def("on_garbage_collection", &OnGarbageCollection);
  module.def("run_as_pause", &RunAsPause);
  module.def("take_pauses", [] { return pauses.Take(); });
  module.def("probe_speed", &ProbeSpeed);
  module.def("position", [] { return ProcessRecorder().Position(); });
  module.def("stream_number",
             [](uintptr_t handle) { return NumberOf(reinterpret_cast<void*>(handle)); });
  module.def("assign_stream", [](int32_t stream, int32_t thread_id, bool shared) {
    ProcessDeviceClock().Assign(Checked(stream), thread_id, shared);
  });
  module.def(
      "release_events", [] { ProcessDeviceClock().Release(); },
      py::call_guard<py::gil_scoped_release>());
  BindTorch(module);
}

}  // namespace layerclock
