"""The CUDA streams and events that all threads and frameworks share."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from layerclock import _core

_lending = threading.Lock()
_event_users: set[ExitStack] = set()


def use_events(undo: ExitStack) -> None:
    """Keep the CUDA events until `undo` closes, and until no other framework uses them either."""

    def release() -> None:
        _event_users.discard(undo)
        if not _event_users:
            _core.release_events()

    undo.callback(release)
    _event_users.add(undo)


class SharedStream:
    """While several lanes hold it, its markers fail: their work cannot be told apart."""

    def __init__(self, number: int) -> None:
        self._stream = number
        self._thread_ids: set[int] = set()
        self.shared = False  # since the stream was last free

    @property
    def stream(self) -> int:
        return self._stream

    def hold(self, thread_id: int) -> None:
        stream = self.stream
        with _lending:
            self._thread_ids.add(thread_id)
            self.shared = len(self._thread_ids) > 1
            _core.assign_stream(stream, thread_id, self.shared)

    def assign_stream(self, thread_id: int) -> None:
        """Give a lane to the markers that cannot read their token."""
        with _lending:
            _core.assign_stream(self._stream, thread_id, self.shared)

    def release(self, thread_id: int) -> None:
        with _lending:
            self._thread_ids.discard(thread_id)
            if not self._thread_ids:
                self.shared = False
                _core.assign_stream(self._stream, _core.UNKNOWN_THREAD, False)
