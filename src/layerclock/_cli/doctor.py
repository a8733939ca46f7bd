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

_PACKAGES = (
    "numpy",
    "tensorflow",
    "tensorflow-cpu",
    "keras",
    "tf_keras",
    "jax",
    "jaxlib",
    "flax",
    "equinox",
    "torch",
    "fastai",
    "lightning",
    "transformers",
    "concrete-ml",
)


def build(_: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    entries = [each for each in FRAMEWORKS if each.diagnosed_as and _is_installed(each)]
    if not entries:
        raise LayerclockError(
            "There is nothing to build for. Install TensorFlow, JAX or PyTorch first."
        )
    for entry in entries:
        print(printable(str(entry.load().build())))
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


def _is_installed(entry: Entry) -> bool:
    return find_spec(entry.library.partition(".")[0]) is not None


def _diagnosis(entry: Entry) -> Iterator[tuple[str, str]]:
    if entry.diagnosed_as and _is_installed(entry):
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
