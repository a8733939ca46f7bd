"""Follow one thread through the scopes that lie around its compiled programs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, cast

from layerclock._frameworks.jax import queue
from layerclock._frameworks.jax.session import JaxSession
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.positions import Positions
from layerclock._runtime.scopes import Stack
from layerclock._runtime.session import Replica
from layerclock._runtime.stamps import Stamps
from layerclock._runtime.tracker import ThreadTracker

_SEVERAL_THREADS = (
    "Several threads had a step or a region open around compiled code at once, or ran it on one "
    "GPU. Their times may be mixed."
)
_trackers: weakref.WeakSet[JaxTracker] = weakref.WeakSet()


class JaxTracker(ThreadTracker):
    def __init__(self) -> None:
        super().__init__()
        self.eager_calls = 0  # of layers, outside any trace
        self.is_dispatching = self._runs_steps = False
        _trackers.add(self)

    @property
    def stack(self) -> Stack:
        return tuple(cast(OpenScope, each).scope for each in self.open_scopes)

    def record(self, new: Positions, stamps: Stamps) -> None:
        with queue.Batch():
            super().record(new, stamps)

    def write(self, replica: Replica, stamps: Sequence[int], stream: int = 0) -> None:
        """The regions of a thread that only loads data must not turn up in another's steps."""
        self._runs_steps = self._runs_steps or any(x.in_step for x in self.positions.values())
        if self._runs_steps or self.last_model:
            cast(JaxSession, replica.session).write(replica.index, stamps)
        else:
            super().write(replica, stamps)

    def check_alone(self, session: JaxSession) -> None:
        """Markers can tell runs apart, but not whose scopes lie around them, nor whose kernels."""
        on_gpu = session.runs_on[0].platform != "cpu"
        for other in [each for each in list(_trackers) if each is not self]:
            if session.replicas[0] in other.positions or (on_gpu and other.is_dispatching):
                session.complain(_SEVERAL_THREADS)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracker = JaxTracker()
        self.labels: list[Any] = []  # of the scopes that it is tracing, outermost first


thread = _Thread()
