"""Compile and load the library that hears of autograd nodes and of ops without Python."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

from layerclock import _core
from layerclock._errors import LayerclockError, log
from layerclock._frameworks.building import SOURCES, Library, unloadable
from layerclock._frameworks.versions import release

_TORCH = Path(torch.__file__).parent
_LIBRARIES = [_TORCH / "lib/libtorch_cpu.so", _TORCH / "lib/libc10.so"]


class Loaded:
    library: ctypes.CDLL


@cache
def is_available() -> bool:
    """The first call loads it, and may have to compile it."""
    try:
        load()
    except LayerclockError as error:
        log.warning("layerclock: %s Until then, timing a backward pass costs more.", error)
        return False
    return True


def load(must_keep: bool = False) -> Path:
    path = _library().obtain(must_keep)
    try:
        Loaded.library = ctypes.CDLL(str(path))
        make = Loaded.library.layerclock_node_observer
    except (OSError, AttributeError) as error:
        raise unloadable(path, error) from error
    _core.attach_node_observer(ctypes.cast(make, ctypes.c_void_p).value or 0)
    return path


def _library() -> Library:
    return Library(
        name="node observer",
        release=f"torch-{torch.__version__}",
        facts={
            "commit": torch.version.git_version,
            "sizes": [path.stat().st_size for path in _LIBRARIES if path.exists()],
        },
        inputs=(*sorted(SOURCES.glob("torch/*")), Path(__file__)),
        command=_command,
        lack=f"layerclock has no node observer for PyTorch {torch.__version__} yet",
        duration="half a minute",
        needs="PyTorch's headers, and a compiler that can read them",
    )


def _command(compiler: list[str], output: Path) -> list[str]:
    """No run path is set: PyTorch's libraries are in the process when this one is loaded."""
    return [
        *compiler,
        "-std=c++20" if release(torch.__version__) >= (2, 11) else "-std=c++17",
        *("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(_TORCH / "include")),
        # As one unit, since reading PyTorch's headers takes most of the time.
        *("-include", str(SOURCES / "torch/op_observer.cc")),
        str(SOURCES / "torch/node_observer.cc"),
        *map(str, _LIBRARIES),
        *("-Wl,--no-undefined", "-o", str(output)),
    ]
