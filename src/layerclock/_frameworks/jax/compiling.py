"""Put the markers into a program's copy while XLA compiles it.

JAX's persistent cache keys on neither names nor compiler passes, so it would take the copy for the
original. The copy therefore never goes through that cache.
"""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, Protocol

import jax
from jax.extend import xla

from layerclock._errors import LayerclockError
from layerclock._frameworks.jax import private_jax
from layerclock._frameworks.jax.tracker import thread
from layerclock._frameworks.versions import release
from layerclock._frameworks.xla import marking
from layerclock._frameworks.xla.marking import Findings
from layerclock._frameworks.xla.source import Source
from layerclock._model.records import Signal

_SUFFIX = re.compile(r"_layerclock(\d+)")


class Markable(Protocol):
    def source_for(self, devices: Sequence[Any]) -> Source: ...
    def review(self, source: Source, findings: Findings) -> None:
        """Raise if the executable must not run."""


class NotCompiled(Exception):
    """The copy has not run, so its operands are as they were. The cause says why."""


_numbers = itertools.count(1)
_copies: weakref.WeakValueDictionary[int, Markable] = weakref.WeakValueDictionary()
_compiling: dict[int, tuple[Source, list[Findings | BaseException]]] = {}


def install(undo: ExitStack) -> None:
    _register_pass()
    private_jax.hook_compiler(undo, _compile)


def name_for(copy: Markable, function: str) -> str:
    """By this name the hooks know its modules."""
    _copies[number := next(_numbers)] = copy
    return f"{function[:100]}_layerclock{number}"


@cache
def _register_pass() -> None:
    """It stays, as JAX cannot take a pass back from a plugin that is yet to start."""
    stage = xla.PipelineStage.POST_SCHEDULER
    # JAX 0.10 lists its platforms as "cuda" by default, but then looks for "gpu" among them.
    platforms = ["cpu", "gpu"] if release(jax.__version__) == (0, 10) else None
    xla.register_hlo_module_transformation(
        _mark, name="layerclock", stage=stage, platforms=platforms
    )


def _compile(name: str, devices: Sequence[Any], compile: Callable[[bool], Any]) -> Any:
    if (copy := _copies.get(number := _number_in(name))) is None:
        executable = compile(True)
        for replica, at in thread.tracker.positions.items():
            if at.in_step:
                replica.journal.signal(Signal.WARM_UP)
        return executable
    outcomes: list[Findings | BaseException] = []
    try:
        _compiling[number] = (source := copy.source_for(devices)), outcomes
        executable = compile(False)
        if not outcomes:
            raise LayerclockError("its compiler did not show the scheduled program")
        if isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        copy.review(source, outcomes[0])
    except Exception as error:
        raise NotCompiled from error
    finally:
        _compiling.pop(number, None)
    return executable


def _mark(module: bytes) -> bytes | None:
    """A module's name comes first in it."""
    number = _number_in(module[:160].decode("latin-1"))
    if number not in _compiling:
        return None
    source, outcomes = _compiling[number]
    try:
        module, findings = marking.mark(module, source, number)
    except BaseException as error:  # Ctrl-C too must get past XLA
        outcomes.append(error)
        return None
    outcomes.append(findings)
    return module


def _number_in(name: str) -> int:
    return int(found[1]) if (found := _SUFFIX.search(name)) else 0
