"""Compile the markers' handlers for the user's jaxlib, and register them with XLA."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.building import SOURCES, Library, unloadable
from layerclock._frameworks.xla.custom_calls import MARK, THREAD_ID

WRITE = "layerclock_write"
_SOURCE = SOURCES / "xla/jax_handlers.cc"


def obtain(must_keep: bool = False) -> Path:
    return Library(
        name="markers",
        release=f"jaxlib-{jaxlib.__version__}",
        facts={},
        inputs=(_SOURCE, SOURCES / "recorder/recorder_api.h", Path(__file__)),
        command=_command,
        lack=f"layerclock has no library of markers for jaxlib {jaxlib.__version__} yet",
        duration="a few seconds",
        needs="jaxlib's headers, and a compiler for C++17",
    ).obtain(must_keep)


@cache
def load() -> ctypes.CDLL:
    path = obtain()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise unloadable(path, error) from error
    library.layerclock_attach(ctypes.c_void_p(_core.API_ADDRESS))
    library.layerclock_stream_of.restype = ctypes.c_void_p
    for target, platform, handler in (
        (MARK, "cpu", library.layerclock_mark_on_host),
        (THREAD_ID, "cpu", library.layerclock_thread_id_on_host),
        (MARK, "CUDA", library.layerclock_mark_on_cuda),
        (WRITE, "cpu", library.layerclock_write_on_host),
        (WRITE, "CUDA", library.layerclock_write_on_cuda),
    ):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform)
    return library


def check(device: Any) -> None:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    if device.platform != "cpu" and not is_cuda:
        raise LayerclockError(
            f"layerclock times JAX on CPUs and CUDA GPUs, and this is a {device.device_kind}. "
            "Set JAX_PLATFORMS=cpu to time it on the CPU."
        )


def ordinal_of(device: Any) -> int:
    """The number by which a handler knows the device that it runs for. That of a CPU is global."""
    return int(device.id if device.platform == "cpu" else device.local_hardware_id)


def list_stamps(address: int, stamps: Sequence[int]) -> None:
    """`WRITE` records these when it is given the buffer at that address."""
    array = (ctypes.c_int32 * len(stamps))(*stamps)
    load().layerclock_list(ctypes.c_void_p(address), array, len(stamps))


def name_stream(device: Any) -> bool:
    """Say which GPU a stream's records are of. False if no marker has run there yet."""
    if handle := load().layerclock_stream_of(ordinal_of(device)):
        collector.stream_names[_core.stream_number(handle)] = f"GPU:{ordinal_of(device)}"
    return bool(handle)


def _command(compiler: list[str], output: Path) -> list[str]:
    return [
        *compiler,
        *("-std=c++17", "-O2", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-isystem", jax.ffi.include_dir(), str(_SOURCE), "-o", str(output)),
    ]
