"""Have XLA hand over the programs of labelled functions once it has scheduled them."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.xla import marking
from layerclock._frameworks.xla.source import Source
from layerclock._model.records import Signal

_Reply = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)
_Rewrite = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, _Reply, ctypes.c_void_p
)


@dataclass(eq=False)
class Program:
    """A labelled function, and what came of compiling it. Each input shape is compiled anew."""

    source: Source
    findings: list[marking.Findings] = field(default_factory=list)  # of each compilation
    error: BaseException | None = None


_programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()
compilations = 0  # of all programs


@cache
def is_available() -> bool:
    """TensorFlow has the hook from 2.22 on."""
    install = op_library.load().layerclock_hook_compiler
    install.restype = ctypes.c_bool
    return bool(install(_callback))


def expect(function: str, program: Program) -> None:
    """Mark the function of this name whenever it is compiled, for as long as `program` lives."""
    _programs[_number_in(function)] = program


def _number_in(name: str) -> int:
    return int((re.findall(r"_layerclock_(\d+)", name) or [-1])[-1])


def _rewrite(name: bytes, module: int, size: int, reply: Callable[..., bool], context: int) -> None:
    """It runs within XLA, which no exception may reach. The program then stays as it is."""
    global compilations
    number = _number_in(name.decode(errors="replace"))
    if (program := _programs.get(number)) is None:
        return
    try:
        for replica in {each: None for group in program.source.groups for each in group.positions}:
            replica.journal.signal(Signal.WARM_UP)
        marked, findings = marking.mark(ctypes.string_at(module, size), program.source, number)
        if not reply(context, marked, len(marked)):
            raise ValueError("XLA does not take the program with markers between its kernels")
        program.findings.append(findings)
    except BaseException as error:
        program.error = error
    compilations += 1


_callback = _Rewrite(_rewrite)  # XLA keeps it for good
