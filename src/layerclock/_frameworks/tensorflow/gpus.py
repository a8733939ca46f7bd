"""Find the stream of each GPU, and put the markers that Python writes on the right one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._errors import LayerclockError
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks.stamps import Stamps
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import Positions, Track, guarded
from layerclock._model.records import Signal
from layerclock._runtime.streams import SharedStream, use_events

stream_names: dict[int, str] = {}


def install(undo: ExitStack) -> None:
    use_events(undo)


def check() -> None:
    """On any other accelerator, the host's clock would show only when work is queued."""
    is_cuda = tf.sysconfig.get_build_info().get("is_cuda_build")
    for kind in ("TPU", "XPU", *(() if is_cuda else ("GPU",))):
        if tf.config.get_visible_devices(kind):
            raise LayerclockError(
                f"layerclock times CPUs and CUDA GPUs, and TensorFlow sees a {kind} that is "
                f"neither. To time the model on the CPU, first call "
                f"tf.config.set_visible_devices([], {kind!r})."
            )


@cache
def any_visible() -> bool:
    """Ask only once something runs: until then the user may still configure the devices."""
    return bool(tf.config.list_logical_devices("GPU"))


class Gpu(SharedStream):
    """A logical device. TensorFlow and XLA run its kernels on one stream."""

    def __init__(self, name: str) -> None:
        super().__init__(_core.UNREACHABLE_STREAM)
        self.name = name

    @property
    def stream(self) -> int:
        """Only a kernel is told the stream, so run a marker there and look at its record."""
        if self._stream == _core.UNREACHABLE_STREAM:
            tag, position = private_tf.trace_count() % 2**31, _core.position()
            with tf.device(self.name):
                op_library.mark(tf.constant(_core.MAX_THREAD_ID), [0, 0, tag])
            records = _core.read(position)[0]
            own = (records["channel"] == 0) & (records["tag"] == tag)
            self._stream = int(records["stream"][own][0])
            stream_names[self._stream] = self.name
        return self._stream


@cache
def gpu_of(device: str) -> Gpu | None:
    """The one object for the GPU that a device name means. None for any other device."""
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type != "GPU":
        return None
    index = spec.device_index or 0
    if index >= len(tf.config.list_logical_devices("GPU")):
        index = 0  # as soft placement does
    return Gpu(device) if device == (name := f"GPU:{index}") else gpu_of(name)


def name_streams(devices: Iterable[str]) -> None:
    """So that a profile can say which GPUs its markers ran on."""
    for gpu in filter(None, map(gpu_of, devices)):
        stream_names[gpu.stream] = gpu.name


def home_of(track: Track) -> Gpu | None:
    """Where a step that starts now is expected to run."""
    session = track.session
    if session.devices:
        return gpu_of(session.devices[track.replica])
    if scope := private_tf.device_scope():
        return gpu_of(scope)
    if session.weights_device is None and (weights := session.weights()):
        devices = (handle.device for handle in private_tf.handles_of(weights) if handle is not None)
        session.weights_device = next(filter(gpu_of, devices), "GPU:0")
    return gpu_of(session.weights_device or "GPU:0")


class GpuPen:
    """Writes one thread's records, each with an event on the GPU that its model last used."""

    def __init__(self, thread_id: int) -> None:
        self._thread_id = thread_id
        self._gpus: dict[Track, Gpu | None] = {}  # of the steps under way
        self._held: set[Gpu] = set()

    @guarded
    def follow(self, results: Iterable[Any]) -> None:
        """The next marker closes the work that made these, so it belongs on their GPU."""
        tensors = [result for result in results if isinstance(result, tf.Tensor)]
        # The newest decides, since others may be inputs that a layer hands on.
        devices = (each.device for each in sorted(tensors, key=private_tf.tensor_id)[::-1])
        if gpu := next(filter(None, map(gpu_of, devices)), None):
            self._gpus |= {track: gpu for track in self._gpus if len(track.session.tracks) == 1}

    def would_write_on(self, device: str, stamps: Stamps) -> bool:
        return all(self._gpus.get(track) is gpu_of(device) for track in stamps)

    @guarded
    def move(self, new: Positions, stamps: Stamps) -> None:
        gpus = self._gpus | {track: home_of(track) for track in new if track not in self._gpus}
        self._hold_only(gpus.values())
        for track, own in stamps.items():
            self._write(own, gpus.get(track))
        self._gpus = {track: gpus[track] for track in new}
        self._hold_only(self._gpus.values())

    @contextmanager
    def lending(self, homes: dict[Track, Gpu | None], off: bool) -> Iterator[None]:
        """Give this thread's lane to the markers of a compiled function, which cannot read it."""
        try:
            self._hold_only([*self._gpus.values(), *homes.values()])
            for home in filter(None, homes.values()):
                home.assign_stream(_core.SWITCHED_OFF if off else self._thread_id)
            yield
        finally:
            for track, gpu in homes.items():
                # Its last markers may have gone to the other thread's lane. This one fails too.
                if gpu and gpu.shared and track not in self._gpus:
                    self._write([track.journal.channel, Signal.PAUSE, 0], gpu)
            self._hold_only(self._gpus.values())

    def _write(self, stamps: list[int], gpu: Gpu | None) -> None:
        _core.write(stamps, self._thread_id, gpu.stream if gpu else 0)

    def _hold_only(self, gpus: Iterable[Gpu | None]) -> None:
        wanted = {gpu for gpu in gpus if gpu}
        for gpu in wanted - self._held:
            self._held.add(gpu)
            gpu.hold(self._thread_id)
        for gpu in self._held - wanted:
            gpu.release(self._thread_id)
            self._held.discard(gpu)
