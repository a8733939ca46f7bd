"""Run steps under TensorFlow's profiler, and read when each op or kernel ran."""

from __future__ import annotations

import math
import re
import tempfile
import time
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from layerclock._analysis.op_times import OpRun
from layerclock._errors import LayerclockError
from layerclock._frameworks.tensorflow.markers.library import CALLERS
from layerclock._frameworks.tensorflow.op.op_library import MARKER

_SYNC = "layerclock sync "
_SYNC_TRIES = 5
_END_OF_KERNEL = "end: "
_NEW_TASK = "ThreadpoolListener::StartRegion"
_EVERY_OP = 3  # below this level the profiler skips the ops that it thinks cheap
# These only hand a tensor on. Markers do not hold them, so they may run in any layer's time.
_NO_WORK = {MARKER, "Const", "Identity", "IdentityN", "NoOp", "ReadVariableOp", "_Arg", "_Retval"}
_NO_WORK |= {"Shape", "VariableShape", "_Recv", "_Send", "_HostRecv", "_HostSend", "_DeviceRetval"}
_LEAST_COPY = 20_000  # nanoseconds. A read that takes longer has copied its variable.
_ENCLOSING_HLO = ("while", "conditional", "call")
_PLUMBING_HLO = ("parameter", "constant", "bitcast", "broadcast", "tuple", "get-tuple-element")


class _Event(NamedTuple):
    name: str
    op_type: str  # empty unless it is a TensorFlow op
    start: int
    end: int
    stats: Mapping[str, Any]


class _Kernel(NamedTuple):
    type: str
    holds: tuple[str, ...] = ()
    encloses: bool = False


def trace(step: Callable[[], None], steps: int) -> Any:
    """Return the profiler's XSpace."""
    options = tf.profiler.experimental.ProfilerOptions(_EVERY_OP, python_tracer_level=0)
    with tempfile.TemporaryDirectory(prefix="layerclock-") as folder:
        try:
            tf.profiler.experimental.start(folder, options)
        except tf.errors.AlreadyExistsError:
            raise LayerclockError(
                "ops needs TensorFlow's profiler, which is already recording. Stop it first."
            ) from None
        try:
            for _ in range(steps):
                _synchronise_clocks()
                step()
        finally:
            tf.profiler.experimental.stop()
        (path,) = Path(folder).rglob("*.xplane.pb")
        return xplane_pb2.XSpace.FromString(path.read_bytes())


def _synchronise_clocks() -> None:
    """Leave events whose names say what the steady clock read just before each began."""
    for _ in range(_SYNC_TRIES):
        with tf.profiler.experimental.Trace(f"{_SYNC}{time.monotonic_ns()}"):
            pass


def runs_in(space: Any, on_gpu: bool) -> list[OpRun]:
    """The kernels on the GPUs, or the ops on the host."""
    host = [e for plane in space.planes if plane.name == "/host:CPU" for e in _events(plane)]
    host.sort(key=lambda event: event.start)
    kernels = _xla_kernels(space)
    if on_gpu:
        planes = (plane for plane in space.planes if plane.name.startswith("/device:GPU"))
        runs = _on_gpu([event for plane in planes for event in _events(plane)], host, kernels)
    else:
        runs = _on_host(host, kernels)
    shift = _shift_to_steady_clock(host)
    return [
        run._replace(
            start=run.start + offset,
            end=run.end + offset,
            launched=None if run.launched is None else run.launched + offset,
        )
        for run in runs
        if run.type not in _NO_WORK
        or (run.type == "ReadVariableOp" and run.end - run.start > _LEAST_COPY)
        for offset in [shift(run.start)]
    ]


def _shift_to_steady_clock(host: list[_Event]) -> Callable[[int], int]:
    """The two clocks drift, so each step has its own shift: that of its promptest event."""
    marks = [event for event in host if event.name.startswith(_SYNC)]
    shifts = [int(event.name.removeprefix(_SYNC)) - event.start for event in marks]
    firsts = range(0, len(marks), _SYNC_TRIES)
    starts = [marks[first].start for first in firsts]
    best = [max(shifts[first : first + _SYNC_TRIES]) for first in firsts]
    return lambda moment: best[max(bisect_right(starts, moment) - 1, 0)]


def _events(plane: Any) -> Iterator[_Event]:
    titles = {key: (m.name, m.display_name) for key, m in plane.event_metadata.items()}
    stat_names = {key: each.name for key, each in plane.stat_metadata.items()}
    for line in plane.lines:
        first_kernel = None  # of the task that this thread is carrying out
        for event in sorted(line.events, key=lambda event: event.offset_ps):
            name, shown = titles[event.metadata_id]
            if name == _NEW_TASK:
                first_kernel = None
            if name.startswith(("Threadpool", "ExecutorState")):  # most of a trace
                continue
            start, stats = line.timestamp_ns + event.offset_ps // 1000, _stats(event, stat_names)
            if "hlo_op" in stats:
                first_kernel = first_kernel or start
            elif name.startswith(_END_OF_KERNEL):  # it is told after the kernels that it set off
                start = first_kernel or start
            op_type = shown if name.endswith(f":{shown}") else ""
            end = start + event.duration_ps // 1000
            yield _Event(name.removesuffix(f":{op_type}"), op_type, start, end, stats)


def _stats(holder: Any, names: Mapping[int, str]) -> dict[str, Any]:
    return {
        names[stat.metadata_id]: names[stat.ref_value]
        if kind == "ref_value"
        else getattr(stat, kind)
        for stat in holder.stats
        if (kind := stat.WhichOneof("value"))
    }


def _on_host(events: list[_Event], kernels: Mapping[tuple[int, str], _Kernel]) -> list[OpRun]:
    runs: list[OpRun] = []
    # A kernel that hands its work to other threads returns at once, and its end is told apart.
    ends: dict[str, deque[int]] = defaultdict(deque)
    for event in events:
        if event.name.startswith(_END_OF_KERNEL):
            ends[event.name.removeprefix(_END_OF_KERNEL)].append(event.start)
    for event in events:
        if "hlo_op" in event.stats:
            end = ends[event.name].popleft() if ends[event.name] else 0
            runs.append(_xla_run(event._replace(end=max(event.end, end)), kernels))
        elif event.op_type:
            is_call = event.op_type in CALLERS or event.op_type.startswith("__")
            runs.append(OpRun(event.name, event.op_type, event.start, event.end, encloses=is_call))
        elif (op := event.stats.get("eager_op")) and not int(event.stats.get("is_func", 0)):
            runs.append(OpRun(op, op, event.start, event.end))
    return runs


def _on_gpu(
    events: list[_Event], host: list[_Event], kernels: Mapping[tuple[int, str], _Kernel]
) -> list[OpRun]:
    """A kernel belongs between the two markers that the host queued around its launch."""
    launches = {event.stats.get("correlation_id"): (event.start + event.end) // 2 for event in host}
    launches.pop(None, None)
    runs = []
    for event in events:
        if (launched := launches.get(event.stats.get("correlation_id"))) is None:
            continue
        if "hlo_op" in event.stats:
            run = _xla_run(event, kernels)
        else:
            name, _, op_type = str(event.stats.get("tf_op", "")).rpartition(":")
            run = OpRun(name or event.name, op_type or event.name, event.start, event.end)
        runs.append(run._replace(launched=launched, encloses=False))
    if not runs:
        raise LayerclockError(
            "TensorFlow's profiler saw no kernel on the GPU, so the ops cannot be listed. It "
            "needs CUPTI: pip install 'tensorflow[and-cuda]', and permission to profile."
        )
    return runs


def _xla_run(event: _Event, kernels: Mapping[tuple[int, str], _Kernel]) -> OpRun:
    name = str(event.stats["hlo_op"])
    kernel = kernels.get((int(event.stats.get("program_id", 0)), name)) or _Kernel(_stem(name))
    return OpRun(name, kernel.type, event.start, event.end, kernel.holds, None, kernel.encloses)


def _stem(name: str) -> str:
    return re.sub(r"(\.\d+|\.clone)+$", "", name)


def _xla_kernels(space: Any) -> dict[tuple[int, str], _Kernel]:
    """The profiler keeps each compiled program, under a name that ends in its number."""
    kernels: dict[tuple[int, str], _Kernel] = {}
    for plane in space.planes:
        for entry in plane.event_metadata.values() if plane.name == "/host:metadata" else ():
            number = re.search(r"\((\d+)\)$", entry.name)
            for stat in entry.stats:
                if number and stat.bytes_value:
                    module = hlo_pb2.HloProto.FromString(stat.bytes_value).hlo_module
                    kernels |= {(int(number[1]), n): kernel for n, kernel in _kernels_of(module)}
    return kernels


def _kernels_of(module: Any) -> Iterator[tuple[str, _Kernel]]:
    computations = {each.id: each for each in module.computations}

    def parts(instruction: Any) -> Iterator[Any]:
        if instruction.opcode not in ("fusion", "call"):
            yield instruction
            return
        for called in instruction.called_computation_ids:
            for inner in computations[called].instructions:
                yield from parts(inner)

    for instruction in (each for c in computations.values() for each in c.instructions):
        opcode = instruction.opcode
        if instruction.custom_call_target == "layerclock_mark":
            yield instruction.name, _Kernel(MARKER)
            continue
        kind = _stem(instruction.name) if opcode == "fusion" else opcode
        kind = instruction.custom_call_target or kind
        yield (
            instruction.name,
            _Kernel(kind, _holds(instruction, parts(instruction)), opcode in _ENCLOSING_HLO),
        )


def _holds(kernel: Any, parts: Iterable[Any]) -> tuple[str, ...]:
    """The TensorFlow ops that XLA made the parts from, those with the most elements first."""
    working = [part for part in parts if part.opcode not in _PLUMBING_HLO] or [kernel]
    elements: Counter[str] = Counter()
    for part in working:
        origin = part.metadata if part.metadata.op_type else kernel.metadata
        if "layerclock/" not in origin.op_name:
            elements[origin.op_type or part.opcode] += math.prod(part.shape.dimensions)
    return tuple(name for name, _ in elements.most_common()) or ("layerclock's own ordering",)
