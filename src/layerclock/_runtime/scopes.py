"""What a framework reports: the scopes, such as calls and phases, that the program is inside."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeAlias

from layerclock._model.records import Mode, OutputShape, Phase, Shape

if TYPE_CHECKING:
    from layerclock._runtime.session import Session


class Kind(Enum):
    RUN = auto()  # a call of a trainer's step function, which may hold several steps
    STEP = auto()  # one batch of a run
    STEP_BLOCK = auto()  # `with layerclock.step():`
    REPLICA = auto()
    PHASE = auto()
    LAYER = auto()  # a call of a layer, be it a whole model
    UPDATE = auto()  # within the optimizer's phase, its work on the weights of one layer
    REGION = auto()
    STAGE = auto()  # from `layerclock.mark` to the next, or to the end of the scope around it
    OPAQUE = auto()  # code whose parts cannot be told apart, as under `tf.vectorized_map`
    UNTIMED = auto()  # a step that `every` leaves out, where there would be no other scope


@dataclass(eq=False, slots=True)
class Scope:
    """It says nothing of settings, so a traced one stays good when those change."""

    kind: Kind
    subject: weakref.ref[Any] | None = None  # the layer that is called, or the model concerned
    mode: Mode | None = None  # of a run. A phase outside any step that has one joins the next run.
    in_fit: bool = False
    phase: Phase = "other"
    name: str = ""
    replica: int = 0
    devices: tuple[str, ...] = ()  # of all replicas
    input_shape: Shape | None = None
    output_shape: OutputShape = None
    returns_input: bool = False
    in_own_loop: bool = False  # a phase outside any step, which joins the calls around it
    traced: bool = False  # it stands for every run of one call in a graph
    backward: bool = False
    recomputed: bool = False  # a forward call within a backward pass, as a checkpoint makes
    on_demand: bool = False  # recomputed by whichever gradient needs it first, not by its caller
    untimed: tuple[Session, ...] = ()  # the sessions that leave this step out
    serial: int = field(default_factory=itertools.count(1).__next__)  # shared with the mirror
    _mirror: Scope | None = None

    def mirrored(self) -> Scope:
        """The backward pass of this call. The backward pass of that is backward too."""
        if self._mirror is None and not self.backward:
            self._mirror = replace(self, backward=True)
        return self._mirror or self


Stack: TypeAlias = tuple[Scope, ...]  # outermost first


def nest(outer: Stack, inner: Iterable[Scope]) -> Stack:
    """The stack of `inner` when it runs within `outer`, which may already hold some of it."""
    present = {scope.serial for scope in outer}
    return (*outer, *(scope for scope in inner if scope.serial not in present))
