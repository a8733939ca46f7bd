"""Write records in turn with the work of some devices, without waiting for it.

Programs that one thread dispatches to the same devices run in that order. So Python's own records
are each a run of a program of one marker, as a CUDA event would be on a stream.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from layerclock import _core
from layerclock._frameworks.jax import handlers
from layerclock._runtime.registry import guarded

Devices: TypeAlias = tuple[Any, ...]

_PROCESS = os.getpid()
_call = jax.stages.Compiled.__call__  # without the hook for the user's executables


class _Held(threading.local):
    stamps: dict[Devices, list[list[int]]] | None = None  # for each device


_held = _Held()


class Batch:
    """The records of a `with` block go into one run."""

    _is_outermost = False

    def __enter__(self) -> None:
        if _held.stamps is None:
            self._is_outermost, _held.stamps = True, {}

    @_core.repeat_if_interrupted
    def __exit__(self, *_: object) -> None:
        if self._is_outermost and _held.stamps is not None:
            held, _held.stamps = _held.stamps, None
            for devices, stamps in held.items():
                _dispatch(devices, tuple(map(tuple, stamps)))


def write(devices: Devices, index: int, stamps: Sequence[int]) -> None:
    """On one of `devices`, after the programs that run on all of them."""
    with Batch():
        assert _held.stamps is not None
        _held.stamps.setdefault(devices, [[] for _ in devices])[index] += stamps


def wait_for(devices: Devices, results: Sequence[Any] = ()) -> None:
    """Until they have done all that this thread has given them, and `results` are there."""
    if not _can_run():
        return
    with suppress(RuntimeError):  # if a step has failed, that is for the user to hear
        _marker(devices, ((),) * len(devices))().block_until_ready()
    for result in results:
        with suppress(RuntimeError):  # it may also have been donated since
            result.block_until_ready()


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _can_run() -> bool:
    """A forked child, such as a data loader's, has none of XLA's threads."""
    return os.getpid() == _PROCESS and not jax.config.jax_disable_jit


@guarded
def _dispatch(devices: Devices, stamps: tuple[tuple[int, ...], ...]) -> None:
    if _can_run():
        _marker(devices, stamps)()


@lru_cache(maxsize=4096)
def _marker(devices: Devices, stamps: tuple[tuple[int, ...], ...]) -> Callable[[], Any]:
    program, sharding = _program(devices)
    parts = [_apart(jax.device_put, np.zeros(1, np.int32), each) for each in devices]
    for part, own in zip(parts, stamps, strict=True):
        handlers.list_stamps(part.unsafe_buffer_pointer(), own)
    return partial(_call, program, jax.make_array_from_single_device_arrays((1,), sharding, parts))


@cache
def _program(devices: Devices) -> tuple[Any, Any]:
    sharding = NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec())

    def layerclock_marker(key: Any) -> Any:
        return jax.ffi.ffi_call(handlers.WRITE, key)(key)

    def compile() -> Any:
        key = jax.ShapeDtypeStruct((1,), np.int32, sharding=sharding)
        return jax.jit(layerclock_marker, out_shardings=sharding).lower(key).compile()

    return _apart(compile), sharding


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """From the user's mesh, transformations and settings, which are all those of a thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()
