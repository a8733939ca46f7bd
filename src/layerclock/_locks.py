"""Locks that a forked child finds free, though the thread that held one is not forked with it."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_all: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    _all.add(lock := threading.RLock())
    return lock


def _free_all() -> None:
    for lock in _all:
        lock._at_fork_reinit()  # as `logging` does


os.register_at_fork(after_in_child=_free_all)
