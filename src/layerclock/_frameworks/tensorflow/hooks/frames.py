"""Where the program is: the stack of calls around an op."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from layerclock._model.records import Mode, Phase, Shape

_serials = itertools.count(1)


class Kind(Enum):
    RUN = auto()  # a call of a model's train_function, test_function or predict_function
    STEP = auto()  # one batch of a run
    STEP_BLOCK = auto()  # the block of `layerclock.step()`
    REPLICA = auto()
    PHASE = auto()
    REGION = auto()
    STAGE = auto()  # from `layerclock.mark` to the next, or to the end of the frame around it
    VECTORISED = auto()  # TensorFlow replaces the ops traced here with others, which have no labels
    UNTIMED = auto()  # a step that `every` leaves out, where there would be no other frame
    LAYER = auto()  # a call of a layer, be it a whole model


@dataclass(eq=False, slots=True)
class Scope:
    """One call. A traced one says nothing of settings, so a trace stays good when those change."""

    kind: Kind
    subject: weakref.ref[Any] | None = None
    mode: Mode | None = None
    in_fit: bool = False
    phase: Phase = "other"
    name: str = ""
    replica: int = 0
    devices: tuple[str, ...] = ()  # of all replicas
    input_shape: Shape | None = None
    output_shape: Shape | tuple[Shape | None, ...] | None = None
    backward: bool = False
    recomputed: bool = False  # called by a gradient function, as `recompute_grad` does
    untimed: tuple[Any, ...] = ()  # the sessions that leave this step out
    serial: int = field(default_factory=_serials.__next__)  # shared with the mirror
    _mirror: Scope | None = None

    def mirrored(self) -> Scope:
        """The backward pass of this call. The backward pass of that is backward too."""
        if self._mirror is None and not self.backward:
            self._mirror = replace(self, backward=True)
        return self._mirror or self


Stack: TypeAlias = tuple[Scope, ...]  # outermost first


def nest(outer: Stack, inner: Iterable[Scope]) -> Stack:
    """The place of `inner` when it runs within `outer`, which may hold some of its calls."""
    present = {scope.serial for scope in outer}
    return (*outer, *(scope for scope in inner if scope.serial not in present))


@dataclass(eq=False, slots=True)
class OpGroup:
    """A stay at one place. Its ops run in the order of `order`, as far as their inputs allow."""

    stack: Stack
    order: tuple[int, ...]
    enters: bool = False  # the innermost frame starts here
    # The (op name, output index) of its results: a visit with no ops happened if one is used.
    results: list[tuple[str, int]] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)

    @classmethod
    def next(cls, stack: Stack, within: tuple[int, ...], enters: bool = False) -> OpGroup:
        """A visit that comes after all earlier ones whose order starts with `within`."""
        serial = next(_serials)
        return cls(stack, (*within, serial), enters, serial=serial)


NOWHERE = OpGroup((), (), serial=0)
