"""Find the stream of each GPU, and the GPU on which a step runs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, cast

import tensorflow as tf

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import TensorFlowSession
from layerclock._runtime.session import Replica
from layerclock._runtime.streams import SharedStream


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
    def number(self) -> int:
        """Only a kernel is told the stream, so run a marker there and look at its record."""
        if self._number == _core.UNREACHABLE_STREAM:
            tag, position = private_tf.trace_count() % 2**31, _core.position()
            with tf.device(self.name):
                op_library.mark(tf.constant(_core.MAX_THREAD_ID), [0, 0, tag])
            records = _core.read(position)[0]
            own = (records["channel"] == 0) & (records["tag"] == tag)
            self._number = int(records["stream"][own][0])
            collector.stream_names[self._number] = self.name
        return self._number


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
        collector.stream_names[gpu.number] = gpu.name


def home_of(replica: Replica) -> Gpu | None:
    """Where a step that starts now is expected to run."""
    session = cast(TensorFlowSession, replica.session)
    if session.devices:
        return gpu_of(session.devices[replica.index])
    if scope := private_tf.device_scope():
        return gpu_of(scope)
    if session.weights_device is None and (weights := anatomy.weights_of(session.model())):
        devices = (handle.device for handle in private_tf.handles_of(weights) if handle is not None)
        session.weights_device = next(filter(gpu_of, devices), "GPU:0")
    return gpu_of(session.weights_device or "GPU:0")


def gpu_that_made(results: Iterable[Any]) -> Gpu | None:
    """The newest tensor decides, since others may be inputs that a layer hands on."""
    tensors = [result for result in results if isinstance(result, tf.Tensor)]
    devices = (each.device for each in sorted(tensors, key=private_tf.tensor_id)[::-1])
    return next(filter(None, map(gpu_of, devices)), None)
