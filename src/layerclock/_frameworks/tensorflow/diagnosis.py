"""What `layerclock doctor` says of TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec

import tensorflow as tf

from layerclock._frameworks.building import PACKAGE
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.tensorflow.op import op_cache, op_recipe


def lines(framework: Framework) -> Iterator[tuple[str, str]]:
    for device in tf.config.list_physical_devices("GPU"):
        name = tf.config.experimental.get_device_details(device).get("device_name", "unknown")
        yield device.name.removeprefix("/physical_device:"), f"{name}, timed by CUDA events"
    path = op_cache.obtain()
    origin = "came with layerclock" if path.parent == PACKAGE else "compiled here"
    yield "Marker op", f"for {op_cache.describe(op_recipe.facts())}, {origin}: {path}"
    if self_test.runs_on("tensorflow"):
        yield from self_test.lines(framework, "keras", ("graph", "xla"))
    if find_spec("tf_keras"):
        yield from self_test.lines(framework, "tf_keras", ("graph", "xla"))
