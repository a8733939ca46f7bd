"""Locks that a forked child finds free, though the thread that held one is not forked with it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_all: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    _all.add(lock := threading.RLock())
    return lock


def run_if_free(lock: threading.RLock, work: Callable[[], object]) -> bool:
    """Do the work under the lock, and return True, unless another thread holds it."""
    try:  # Ctrl-C may strike after any call, and must not leave the lock held
        if is_free := lock.acquire(blocking=False):
            work()
        return is_free
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # it is the other thread's
            pass


def _free_all() -> None:
    for lock in _all:
        lock._at_fork_reinit()  # as `logging` does


os.register_at_fork(after_in_child=_free_all)
