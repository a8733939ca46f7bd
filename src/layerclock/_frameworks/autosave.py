"""Keep a file current with a model's profile while it trains."""

from __future__ import annotations

import atexit
import os
import threading
from pathlib import Path
from time import monotonic
from typing import Any

from layerclock import _core
from layerclock._analysis.thinning import thinned
from layerclock._errors import LayerclockError, log
from layerclock._locks import new_lock
from layerclock._runtime.chores import Chore, chores
from layerclock._runtime.session import Session

_SECONDS, _SHARE = 2.0, 0.005
_GRACE_SECONDS = 2.0  # after which a write that is due no longer waits for the end of a step


class Autosave:
    """It writes between steps, where no layer pays for it.

    Its thread is for when no such moment comes: training has ended, or it hangs.
    """

    def __init__(self, session: Session, path: Path) -> None:
        self.session, self.path = session, path
        self._lock, self._process = new_lock(), os.getpid()
        self._written_at = _core.position()
        self._is_whole = True  # the file has all samples
        self._complaint = ""
        self._closed = threading.Event()
        self._chore = Chore(self._write, _SECONDS, _SHARE)
        self._chore.due = monotonic()
        session.describe()
        chores.add(self._chore)
        _open.append(self)
        threading.Thread(target=self._stand_by, name="layerclock-autosave", daemon=True).start()

    def close(self) -> None:
        """Write the whole profile, for the last time."""
        if os.getpid() != self._process:
            return
        self.session.wait()
        with self._lock:
            self._write(is_last=True)
            self.cancel()

    def cancel(self) -> None:
        with self._lock:
            self._closed.set()
            chores.remove(self._chore)
            if self in _open:
                _open.remove(self)

    def _stand_by(self) -> None:
        while not self._closed.wait(_GRACE_SECONDS / 2):
            if self.session.stopped:  # as when the model has been garbage-collected
                self.close()
            elif monotonic() > self._chore.due + _GRACE_SECONDS and self._is_stale:
                self._chore.run()

    @property
    def _is_stale(self) -> bool:
        return _core.position() != self._written_at

    def _write(self, is_last: bool = False) -> None:
        with self._lock:
            if self._closed.is_set() or not (self._is_stale or (is_last and not self._is_whole)):
                return
            self._written_at = _core.position()
            try:
                self._save(is_last)
            except Exception as error:  # a full disk must not end training
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning("layerclock: training goes on, but saving failed: %s", error)

    def _save(self, is_last: bool) -> None:
        try:
            profile = self.session.report(None, in_passing=not is_last)
        except LayerclockError:  # there is no step yet
            return
        (profile if is_last else thinned(profile)).save(self.path)
        self._is_whole = is_last


_open: list[Autosave] = []


def checked_path(path: Any) -> Path:
    """Training may change the working folder, and a mistake must show before training starts."""
    from layerclock._export import saving  # it loads rich, which `import layerclock` must not

    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save_to takes a path such as 'profile.json', not a {type(path).__name__}."
        )
    saving.check(path := Path(path).expanduser().absolute())
    if path.is_dir():
        raise LayerclockError(f"{str(path)!r} is a folder. Give save_to the path of a file.")
    return Path(path)


def start(session: Session, path: Path) -> Autosave:
    for each in [each for each in _open if each.path == path]:
        if not each.session.stopped:
            log.warning("layerclock: %r now holds another model's profile.", str(path))
        each.close()
    return Autosave(session, path)


def close_stopped() -> None:
    for each in [each for each in _open if each.session.stopped]:
        each.close()


@atexit.register
def _close_all() -> None:
    for each in list(_open):
        each.close()
