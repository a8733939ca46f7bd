"""What the markers of a graph need on a GPU: a device each, and the batch to wait for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.analysis import SMALL, Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Node, Value
from layerclock._frameworks.tensorflow.markers.schedule import Segment

_FETCHES = ("IteratorGetNext", "IteratorGetNextSync")


def is_copied(dtype: Any, size: float) -> bool:
    """Whether an op on a GPU is sure to copy it. It may read an int32 or a shape on the host."""
    dtype = tf.as_dtype(dtype)
    return bool((dtype.is_numeric or dtype.is_bool) and dtype != tf.int32 and size > SMALL)


def await_batches(
    segments: Sequence[Segment], analysis: Analysis, on_host: Collection[Value], default: str
) -> None:
    """Make the marker that ends `data` wait for the batch's copy, or the first layer would.

    It takes the batch as an input, and so shares that copy with the ops that read it. The markers
    must have their devices. The second is to await the arguments in `on_host`.
    """
    read_on: dict[Value, set[str]] = {}
    for node in (node for segment in segments for node in segment.nodes):
        for value in map(origin, analysis.reads(node)):
            is_batch = value.node.op in _FETCHES if value.node else value in on_host
            if is_batch and is_copied(value.dtype, value.size) and private_tf.runs_on_gpu(node.op):
                read_on.setdefault(value, set()).add(node.proto.device or default)
    for earlier, segment in pairwise(segments):
        made = [value for node in earlier.nodes for value in node.outputs]
        arriving = [*on_host, *made] if earlier is segments[0] else made
        segment.batch = [value for value in arriving if segment.device in read_on.get(value, ())]


def place_markers(segments: Sequence[Segment], default: str) -> None:
    """A marker goes on the GPU that ran the segment it closes, or failing that, the last one.

    So work on the CPU shows as a gap on the GPU's timeline, and a step keeps to one clock. Where
    the ops name no device the marker names none, and TensorFlow places them alike.
    """
    gpus = [_gpu_of(segment, default) for segment in segments]
    device = next((gpu for gpu in gpus if gpu is not None), None)
    for segment, gpu in zip(segments, gpus, strict=True):
        segment.device = (default or "/device:CPU:0") if device is None else device
        if gpu is not None:
            device = gpu
        elif segment.nodes and device is not None:
            segment.add_caveat("has work on the CPU: the time is how long the GPU waited for it")


def _gpu_of(segment: Segment, default: str) -> str | None:
    devices = Counter(node.proto.device or default for node in segment.nodes if not _on_text(node))
    return next((name for name, _ in devices.most_common() if not _is_cpu(name)), None)


def _on_text(node: Node) -> bool:
    return any(value.dtype == tf.string for value in (*node.inputs, *node.outputs))


def _is_cpu(device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(device).device_type == "CPU")
