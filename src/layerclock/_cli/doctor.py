"""`layerclock doctor` and `layerclock build`."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import time
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from layerclock._errors import LayerclockError, gist
from layerclock._export.tables.prose import EXECUTION_NAMES
from layerclock._export.text import printable
from layerclock._frameworks.versions import check_keras, check_tensorflow, keras_caveats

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
_FAILED = "FAILED: "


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
    for section in (_versions, _tensorflow):
        try:
            for label, text in section():
                failed |= text.startswith(_FAILED)
                print(f"{label:<14} {printable(text)}", flush=True)
        except LayerclockError as error:
            failed = True
            print(f"{'Problem':<14} {printable(str(error))}", flush=True)
    return int(failed)


def _versions() -> Iterator[tuple[str, str]]:
    yield "layerclock", metadata.version("layerclock")
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        for found in list(metadata.distributions(name=package))[:1]:
            yield package, found.version
    resolution = time.get_clock_info("monotonic").resolution * 1e9
    yield "CPU", f"{os.cpu_count()} cores, timed by steady_clock, in steps of {resolution:g} ns"


def _tensorflow() -> Iterator[tuple[str, str]]:
    if find_spec("tensorflow") is None:
        yield "TensorFlow", "is not installed"
        return
    check_tensorflow()
    import tensorflow as tf

    from layerclock._frameworks.keras import self_test
    from layerclock._frameworks.tensorflow.op import op_cache, op_recipe

    for device in tf.config.list_physical_devices("GPU"):
        name = tf.config.experimental.get_device_details(device).get("device_name", "unknown")
        yield device.name.removeprefix("/physical_device:"), f"{name}, timed by CUDA events"
    path = op_cache.obtain()
    origin = "came with layerclock" if path.parent == op_cache.PACKAGE else "compiled here"
    yield "Marker op", f"for {op_cache.describe(op_recipe.facts())}, {origin}: {path}"
    for name in filter(find_spec, ("keras", "tf_keras")):
        try:
            check_keras(library := importlib.import_module(name))
        except (ImportError, AttributeError, LayerclockError) as error:
            yield name, _FAILED + gist(error)
            continue
        yield from (("Note", caveat) for caveat in keras_caveats(library))
        for execution in ("graph", "xla"):
            try:
                fault = self_test.failure(library, execution)
            except Exception as error:
                fault = gist(error)
            title = f"{name}, {EXECUTION_NAMES[execution]}"
            yield "Self-test", f"{_FAILED}{title}: {fault}" if fault else f"passed: {title}"
