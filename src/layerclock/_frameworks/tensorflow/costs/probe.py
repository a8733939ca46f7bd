"""TensorFlow's kernels, for the roofline of one device."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from layerclock._analysis.machine import processor
from layerclock._frameworks.tensorflow import private_tf
from layerclock._model.records import Execution
from layerclock._runtime.roofline import Trial

_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_CHANNELS, _IMAGE = 128, 16
_STREAMED = 2**27  # bytes in one run, so that the call is a small part of it
_CHAIN = 200
_GPU_REPEATS = 8  # waiting for a GPU takes as long as a small product


class TensorFlowProbe:
    def __init__(self, device: str) -> None:
        """`device` is as a profile names it."""
        spec = tf.DeviceSpec.from_string(device.partition(",")[0])
        self._on_gpu = spec.device_type == "GPU"
        self._place = f"GPU:{spec.device_index or 0}" if self._on_gpu else "CPU:0"
        self.device = _name_of_gpu(spec.device_index or 0) if self._on_gpu else processor()
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        self.setup = (
            f"TensorFlow {tf.__version__}, TF32 {tf32}"
            if self._on_gpu
            else f"TensorFlow {tf.__version__}, {len(os.sched_getaffinity(0))} cores, "
            f"{threads or os.environ.get('TF_NUM_INTRAOP_THREADS') or 'all'} threads, "
            f"oneDNN {os.environ.get('TF_ENABLE_ONEDNN_OPTS', 'by default')}"
        )

    def products(self, dtype: str, side: int) -> Iterator[Trial]:
        """XLA has kernels of its own, and the roofline is the better of the two."""
        if dtype not in _DTYPES:
            return
        square, flops = self._numbers((side, side), dtype), 2 * side**3
        for compiled in (False, True):
            yield self._repeated(flops, tf.matmul, square, square / side, compiled)
        # On a GPU a convolution is no faster, and cuDNN would try out all its algorithms for it.
        if not (self._on_gpu or dtype.startswith("complex")):
            per_image = 2 * _IMAGE**2 * 9 * _CHANNELS**2
            images = self._numbers((n := -(-flops // per_image), _IMAGE, _IMAGE, _CHANNELS), dtype)
            kernel = self._numbers((3, 3, _CHANNELS, _CHANNELS), dtype) / (9 * _CHANNELS)
            yield self._repeated(n * per_image, _convolve, images, kernel, False)

    def stream(self, working_set: int) -> Trial:
        """In place, since fresh memory would add its page faults."""
        size, repeats = working_set // 12, max(_STREAMED // working_set, 1)
        with tf.device(self._place):
            total = private_tf.plain_variable(self._numbers((size,), "float32"))

        def add(term: Any) -> Any:
            for _ in range(repeats):
                total.assign_add(term, read_value=False)
            return total[0]

        return self._trial(12 * size * repeats, _traced(add), self._numbers((size,), "float32"))

    def launches(self, execution: Execution) -> Trial:
        def chain(x: Any, y: Any) -> Any:
            for _ in range(_CHAIN):  # a graph would fuse ops that have one input
                x = tf.raw_ops.Atan2(y=x, x=y)
            return x

        function = chain if execution == "eager" else _traced(chain, execution == "xla")
        return self._trial(_CHAIN, function, *(self._numbers((1,), "float32") for _ in "xy"))

    def _repeated(
        self, flops: int, product: Callable[[Any, Any], Any], x: Any, y: Any, compiled: bool
    ) -> Trial:
        repeats = _GPU_REPEATS if self._on_gpu else 1

        def chain(x: Any, y: Any) -> Any:
            for _ in range(repeats):
                x = product(x, y)
            return x

        return self._trial(flops * repeats, _traced(chain, compiled), x, y)

    def _trial(self, amount: int, function: Callable[..., Any], *arguments: Any) -> Trial:
        def run() -> None:
            with tf.device(self._place), private_tf.off_the_tape():
                result = function(*arguments)
                if self._on_gpu:  # copying one number back waits for the stream
                    tf.reshape(result, [-1])[0].numpy()

        return Trial(amount, run)

    def _numbers(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Not random, which would use up seeds, and not all alike, which a GPU does faster."""
        with tf.device(self._place):
            ramp = tf.cast(tf.range(math.prod(shape)) % 1021, tf.float32)
            return tf.cast(tf.reshape(tf.cos(ramp), shape), dtype)


def _traced(function: Callable[..., Any], compiled: bool = False) -> Callable[..., Any]:
    traced: Callable[..., Any] = tf.function(function, autograph=False, jit_compile=compiled)
    return traced


def _convolve(images: Any, kernel: Any) -> Any:
    return tf.nn.conv2d(images, kernel, 1, "SAME")


def _name_of_gpu(index: int) -> str:
    """Several logical devices may share one that is physical."""
    physical = [
        each
        for each in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(each) or [None]
    ]
    details = tf.config.experimental.get_device_details(physical[index])
    return str(details.get("device_name", "GPU"))
