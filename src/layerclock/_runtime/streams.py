"""The CUDA streams that all threads and frameworks share."""

from __future__ import annotations

from layerclock import _core
from layerclock._locks import new_lock


class SharedStream:
    """While several threads hold it, its markers fail: their work cannot be told apart."""

    def __init__(self, number: int, handle: int = 0) -> None:
        self._number, self.handle = number, handle
        self._lock = new_lock()
        self._holders: set[int] = set()
        self.shared = False  # since the stream was last free

    @property
    def number(self) -> int:
        return self._number

    def hold(self, thread_id: int) -> None:
        number = self.number
        with self._lock:
            self._holders.add(thread_id)
            self.shared = len(self._holders) > 1
            _core.assign_stream(number, thread_id, self.shared)

    def assign(self, thread_id: int) -> None:
        """Say whose the next markers are, for those that cannot read their token."""
        with self._lock:
            _core.assign_stream(self._number, thread_id, self.shared)

    def release(self, thread_id: int) -> None:
        with self._lock:
            self._holders.discard(thread_id)
            if not self._holders:
                self.shared = False
                _core.assign_stream(self._number, _core.UNKNOWN_THREAD, False)
