"""Choose the device of each marker in a graph that may run on GPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from layerclock._frameworks.tensorflow.markers.dataflow import Node
from layerclock._frameworks.tensorflow.markers.schedule import Segment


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
