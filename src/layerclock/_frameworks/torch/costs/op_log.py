"""The ops that a thread runs while a step is counted. `src/cpp/torch/op_observer.cc` lists them."""

from __future__ import annotations

import ctypes
import json
import os
import threading
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from layerclock._frameworks.torch import node_observer, private_torch
from layerclock._locks import new_lock


class Operand(NamedTuple):
    """A tensor, as an op saw it. Only a dense one has more than a kind."""

    kind: str = "dense"  # or "wrapper" of other tensors, "opaque" as a sparse one is, or "fake"
    shape: Any = None
    dtype: str = ""  # as C++ names it
    storage: int = 0
    storage_bytes: int = 0
    bytes: int = 0  # those that this view of the storage holds


@dataclass
class Op:
    number: int
    name: str  # as "aten::addmm"
    overload: str
    _arguments: str
    _results: str
    parts: list[Op] = field(default_factory=list)  # the ops that it has called

    @cached_property
    def arguments(self) -> list[Any]:
        """Tensors, integers, booleans and lists of those. Anything else is None."""
        return list(_parse(self._arguments))

    @cached_property
    def results(self) -> list[Operand]:
        return operands_in(_parse(self._results))

    @property
    def has_returned(self) -> bool:
        """A checkpoint ends its recomputation by raising from an op, before that op's kernel."""
        return self._results != "null"


_parse = json.JSONDecoder(object_hook=lambda fields: Operand(**fields)).decode


def operands_in(value: Any) -> list[Operand]:
    if isinstance(value, Operand):
        return [value]
    return [each for part in value for each in operands_in(part)] if type(value) is list else []


class TooManyOpsError(Exception):
    pass


class _OpLog:
    """The process has one. All models that one thread counts at the same time share it."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._readers: set[object] = set()
        self._thread: threading.Thread | None = None  # which has the callback
        self._callback = 0

    @property
    def is_watching(self) -> bool:
        """Whether it slows this thread's ops."""
        return self._thread is threading.current_thread()

    def open(self, reader: object) -> bool:
        """False if another thread has it."""
        with self._lock:
            self.remove_idle_callback()
            if self._thread and not self._thread.is_alive():
                self.forget()
            if self._thread is None:
                self._thread = threading.current_thread()
                self._callback = _library().layerclock_open_op_log()
            if self.is_watching:
                self._readers.add(reader)
            return self.is_watching

    def is_open_for(self, reader: object) -> bool:
        return reader in self._readers

    def close(self, reader: object) -> None:
        """On any thread. A finalizer may call it, so it takes no lock."""
        if reader in self._readers:
            self._readers.discard(reader)
            if not self._readers:
                _library().layerclock_close_op_log(0)
            self.remove_idle_callback()

    def remove_idle_callback(self) -> None:
        """Not within a backward pass, as the engine would put it back afterwards."""
        if not self._readers and self.is_watching and not private_torch.is_in_backward_pass():
            self.forget()

    def forget(self) -> None:
        if self._thread:
            _library().layerclock_close_op_log(self._callback if self.is_watching else 0)
            self._readers.clear()
            self._thread = None

    def length(self) -> int:
        if (length := int(_library().layerclock_count_logged_ops())) < 0:
            raise TooManyOpsError
        return length

    def read(self, first: int) -> list[Op]:
        """The outermost ops from this number on."""
        self.length()
        ops: dict[int, Op] = {}
        outermost: list[Op] = []
        lines = _library().layerclock_read_logged_ops(first).decode().splitlines()
        for number, line in enumerate(lines, first):
            caller, name, arguments, results = line.split("\t")
            name, _, overload = name.rpartition(".")
            op = ops[number] = Op(number, name, overload, arguments, results)
            (ops[int(caller)].parts if int(caller) in ops else outermost).append(op)
        return outermost

    def live_storages(self) -> dict[int, int]:
        """The bytes of each storage that an op has touched, and that has not been freed."""
        numbers = list(map(int, _library().layerclock_read_live_storages().split()))
        return dict(zip(numbers[::2], numbers[1::2], strict=True))


@cache
def _library() -> ctypes.CDLL:
    library = node_observer.Loaded.library
    library.layerclock_open_op_log.restype = ctypes.c_uint64
    library.layerclock_close_op_log.argtypes = [ctypes.c_uint64]
    library.layerclock_count_logged_ops.restype = ctypes.c_int64
    library.layerclock_read_logged_ops.argtypes = [ctypes.c_size_t]
    library.layerclock_read_logged_ops.restype = ctypes.c_char_p
    library.layerclock_read_live_storages.restype = ctypes.c_char_p
    return library


op_log = _OpLog()
os.register_at_fork(after_in_child=op_log.forget)  # as in a worker of a `DataLoader`
