"""Reading made-up traces of TensorFlow's profiler."""

import pytest
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import layerclock
from layerclock._analysis.op_times import OpRun
from layerclock._frameworks.tensorflow.op_traces.op_trace import runs_in


def space_of(planes):
    """A plane is a list of lines, and an event is (name, start, end, stats) in nanoseconds."""
    space = xplane_pb2.XSpace()
    for plane_name, lines in planes.items():
        plane = space.planes.add(name=plane_name)
        for events in lines:
            line = plane.lines.add(timestamp_ns=0)
            for name, start, end, *stats in events:
                key = len(plane.event_metadata) + 1
                plane.event_metadata[key].name = name
                event = line.events.add(metadata_id=key, offset_ps=start * 1000)
                event.duration_ps = (end - start) * 1000
                for stat, value in dict(*stats).items():
                    plane.stat_metadata[key := len(plane.stat_metadata) + 1].name = stat
                    event.stats.add(metadata_id=key, str_value=value)
    return space


SYNC = [("layerclock sync 990", 0, 1), ("layerclock sync 1005", 5, 6)]  # the shift is 1000


def test_a_kernel_on_other_threads_ends_before_the_kernels_that_it_sets_off():
    launcher = [*SYNC, ("conv.1", 10, 12, {"hlo_op": "conv.1"})]
    worker = [
        ("ThreadpoolListener::StartRegion", 13, 13),
        ("relu.2", 50, 70, {"hlo_op": "relu.2"}),
        ("end: relu.2", 70, 70),
        ("end: conv.1", 71, 71),
    ]
    runs = runs_in(space_of({"/host:CPU": [launcher, worker]}), on_gpu=False)
    assert [run[1:4] for run in runs] == [("conv", 1010, 1050), ("relu", 1050, 1070)]


def test_kernels_on_a_gpu_are_tied_to_their_launches():
    host = [[*SYNC, ("cuLaunchKernel", 10, 14, {"correlation_id": "7"})]]
    kernel = ("gemm_nn", 100, 300, {"correlation_id": "7", "tf_op": "net/head/MatMul:MatMul"})
    runs = runs_in(space_of({"/host:CPU": host, "/device:GPU:0": [[kernel]]}), on_gpu=True)
    assert runs == [OpRun("net/head/MatMul", "MatMul", 1100, 1300, launched=1012)]
    with pytest.raises(layerclock.LayerclockError, match="CUPTI"):
        runs_in(space_of({"/host:CPU": host}), on_gpu=True)
