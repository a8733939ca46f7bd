"""Make the marker that ends `data` wait until a graph's batch has arrived on the GPU.

Otherwise the first layer would wait for it. The marker takes the batch as an input, and shares the
copy with the ops that read it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.analysis import SMALL, Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Value
from layerclock._frameworks.tensorflow.markers.schedule import Segment

_FETCHES = ("IteratorGetNext", "IteratorGetNextSync")


def is_copied(dtype: Any, size: float) -> bool:
    """Whether an op on a GPU is sure to copy it. It may read an int32 or a shape on the host."""
    dtype = tf.as_dtype(dtype)
    return bool((dtype.is_numeric or dtype.is_bool) and dtype != tf.int32 and size > SMALL)


def await_batches(
    segments: Sequence[Segment], analysis: Analysis, on_host: Collection[Value], default: str
) -> None:
    """The markers must have their devices. The second is to await the arguments in `on_host`."""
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
