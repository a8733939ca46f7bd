"""What a record means.

A record is a time with a (channel, code, tag) stamp. The channel names the instrumented model.
A code of zero or more is the number of a `Payer`, who is charged until the next record of the same
channel and thread. A negative code is a `Signal`, which says where steps start and end.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias, get_args

from layerclock import _core

Mode: TypeAlias = Literal["train", "test", "predict"]
Execution: TypeAlias = Literal["eager", "graph", "xla", "fhe", "inductor"]
Phase: TypeAlias = Literal[
    "data", "forward", "loss", "backward", "reduce", "optimizer", "metrics", "other"
]
StepKindName: TypeAlias = Literal["call", "loop", "block"]
Clock: TypeAlias = Literal["steady_clock", "cuda_events"]
Shape: TypeAlias = tuple[int | None, ...]
OutputShape: TypeAlias = Shape | tuple[Shape | None, ...] | None  # a tuple for several outputs

MODES: tuple[Mode, ...] = get_args(Mode)
EXECUTIONS: tuple[Execution, ...] = get_args(Execution)  # in the recorder's order
TENSORFLOW_EXECUTIONS = EXECUTIONS[:3]
COMPILED: tuple[Execution, ...] = ("graph", "xla", "inductor")
PHASES: tuple[Phase, ...] = get_args(Phase)
REGION = "region"  # the type of a region's row
PASSES: tuple[Phase, Phase] = ("forward", "backward")


class Fusion(NamedTuple):
    """What else is in the compiled kernel whose time a payer is charged."""

    sharers: tuple[Payer | None, ...] = ()  # if it is split. None is no part of the model's steps.
    # Those that ride free in a convolution's or product's kernel, with their share of its bytes.
    passengers: tuple[tuple[Payer, float], ...] = ()
    unowned: bool = False  # the compiler has lost track of whose it is
    apart: bool = False  # the compiler was kept from fusing across layers


class Payer(NamedTuple):
    """Who is charged: a phase of the step, and the layers and regions that are running."""

    phase: Phase
    layers: tuple[int, ...] = ()  # outermost first
    backward: bool = False  # which pass of those layers
    in_model: bool = False  # the model or a layer of it is running, timed or not
    starts_call: bool = False  # the innermost of `layers` has just been called
    batch_shape: Shape | None = None  # known where a step starts
    fusion: Fusion | None = None  # set if the marker was put in after the compiler had fused
    updates: tuple[int, ...] = ()  # the layers whose weights the optimizer is updating

    @property
    def layers_pass(self) -> Phase:
        return PASSES[self.backward]


class Signal(IntEnum):
    WARM_UP = _core.WARM_UP_CODE  # something was built, traced or compiled
    ABORT = -2  # an exception ended the step under way

    # A run is a call of a framework's step function, which may hold several steps, or the block
    # of `layerclock.step()`. These signals have a `run_tag`.
    RUN_BEGIN = -3
    STEP_END = -4
    RUN_END = -5

    # In the user's own loop, a call of the model is a step. Its backward pass comes later.
    CALL_BEGIN = -6  # the tag names the call
    CALL_RESUME = -7  # the tag names the call
    REGION = -8  # a region or a recomputation, which joins the nearest call; tag 1 if backward
    PAUSE = -9

    # With `every`, the regions between these two belong to a call that is not timed.
    SKIP_BEGIN = -10
    SKIP_END = -11

    PART = -12  # the call that begins next is of a part of the model, which the tag names
    BREAK = -13  # the time up to the next record is no part of the step; it has a `run_tag`
    # Around a step, timed or not, to compare the two. They have a `stopwatch_tag`, and cut nothing.
    STOPWATCH_START = -14
    STOPWATCH_STOP = -15
    ACTIVITY = -16  # the tag says what goes on outside timed steps from now on: see `activity.py`

    # Where a framework sees more of the user's own loop than the calls, these make whole steps.
    PHASE = -17  # a phase outside the calls begins; tag 1 if it fetches a batch
    UPDATE = -18  # an optimizer has updated the weights. It does not end the phase that it is in.

    # A trainer fetches the batches of its next run, which this time joins. It has a `run_tag`.
    FETCH = -19


class Fault(IntEnum):
    """Why a marker on a GPU has no device time. The values are the recorder's."""

    NONE = 0
    PENDING = 1
    DRIVER_ERROR = 2
    POOL_EXHAUSTED = 3
    CAPTURING = 4
    SHARED_STREAM = 5


SPLIT_SCALE = 2**20


def split_tag(fraction: float) -> int:
    """For a record that counts as written this far along the way from the record before it."""
    return -1 - round(fraction * SPLIT_SCALE)


_RUN_MODES = (*MODES, None)  # None leaves it to the backward pass to decide


def run_tag(mode: Mode | None, in_fit: bool = False) -> int:
    return 2 * _RUN_MODES.index(mode) + in_fit


def read_run_tag(tag: int) -> tuple[Mode | None, bool]:
    return _RUN_MODES[tag // 2], bool(tag % 2)
