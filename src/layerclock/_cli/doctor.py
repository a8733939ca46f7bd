"""`layerclock doctor` and `layerclock build`."""

from __future__ import annotations

import argparse
import os
import platform
import time
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from itertools import chain

from layerclock._errors import LayerclockError
from layerclock._export.text import printable
from layerclock._frameworks.dispatch import FRAMEWORKS, Entry
from layerclock._frameworks.protocol import FAILED
from layerclock._frameworks.versions import check_tensorflow

_PACKAGES = (
    "numpy",
    "tensorflow",
    "tensorflow-cpu",
    "keras",
    "tf_keras",
    "torch",
    "fastai",
    "concrete-ml",
)


def build(_: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    check_tensorflow()
    from layerclock._frameworks.tensorflow.op import op_cache, op_library, op_recipe

    path = op_cache.obtain(must_keep=True)
    op_library.load()
    print(printable(f"The marker op for {op_cache.describe(op_recipe.facts())} is {str(path)!r}."))
    return 0


def doctor(_: argparse.Namespace) -> int:
    """Each line is printed as soon as it is known, so that a crash would leave those before it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    failed = False
    try:
        for label, text in chain(_versions(), *map(_diagnosis, FRAMEWORKS)):
            failed |= text.startswith(FAILED)
            print(f"{label:<14} {printable(text)}", flush=True)
    except LayerclockError as error:
        failed = True
        print(f"{'Problem':<14} {printable(str(error))}", flush=True)
    return int(failed)


def _diagnosis(entry: Entry) -> Iterator[tuple[str, str]]:
    if entry.diagnosed_as and find_spec(entry.library):
        yield from entry.load().diagnose()
    elif entry.diagnosed_as:
        yield entry.diagnosed_as, "is not installed"


def _versions() -> Iterator[tuple[str, str]]:
    yield "layerclock", metadata.version("layerclock")
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        for found in list(metadata.distributions(name=package))[:1]:
            yield package, found.version
    resolution = time.get_clock_info("monotonic").resolution * 1e9
    yield "CPU", f"{os.cpu_count()} cores, timed by steady_clock, in steps of {resolution:g} ns"
