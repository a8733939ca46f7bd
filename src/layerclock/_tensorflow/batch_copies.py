"""Charge the copy of a batch to the GPU to `data`, in eager mode and before a call of XLA.

TensorFlow copies a tensor when the first op needs it, so that op's layer would pay. A marker that
awaits the batch is that op instead. The runtime keeps the copy with the tensor, so none is added.
A graph copies its inputs itself: see `weave/batch_copies.py`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from layerclock._tensorflow import gpus, op_library, private_tf
from layerclock._tensorflow.cursor import EagerCursor, eager_cursor
from layerclock._tensorflow.frames import Frame, Kind, Visit
from layerclock._tensorflow.session import Session, guarded, locate
from layerclock._tensorflow.stamps import stamps_for_move
from layerclock._tensorflow.weave.batch_copies import is_copied

_DATA = Frame(Kind.PHASE, phase="data")


def is_on_host(tensor: Any) -> bool:
    return "CPU:" in tensor.backing_device


@guarded
def wait_for(batch: Any, session: Session) -> None:
    """Under a strategy, the input pipeline has already put each replica's batch on its GPU."""
    cursor = eager_cursor()
    if not cursor.gpu_pen or len(session.tracks) > 1 or session.stopped:
        return
    tensors = [
        each
        for each in tf.nest.flatten(batch)
        if isinstance(each, private_tf.EagerTensor) and is_on_host(each)
        if is_copied(each.dtype, each.shape.num_elements())
    ]
    if not (tensors and (gpu := gpus.home_of(session.tracks[0]))):
        return
    outer = cursor.visit.place
    try:
        cursor.move(Visit.next((*outer, _DATA), cursor.within))
        with tf.device(gpu.name), private_tf.off_the_tape():
            op_library.mark(cursor.off_token, [], awaited=tensors)
    finally:
        cursor.move(Visit.next(outer, cursor.within))


@guarded
def begin_in_graph(cursor: EagerCursor) -> None:
    """A graph may start to copy before its first marker has run. Its markers end the phase."""
    cursor.write(stamps_for_move(cursor.standings, locate((*cursor.visit.place, _DATA))))
