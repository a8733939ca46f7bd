"""What `layerclock doctor` says of TensorFlow."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from importlib.util import find_spec

import tensorflow as tf

from layerclock._errors import LayerclockError, gist
from layerclock._export.tables.prose import EXECUTION_NAMES
from layerclock._frameworks.building import PACKAGE
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.protocol import FAILED, Framework
from layerclock._frameworks.tensorflow.op import op_cache, op_recipe
from layerclock._frameworks.versions import check_keras, keras_caveats


def lines(framework: Framework) -> Iterator[tuple[str, str]]:
    for device in tf.config.list_physical_devices("GPU"):
        name = tf.config.experimental.get_device_details(device).get("device_name", "unknown")
        yield device.name.removeprefix("/physical_device:"), f"{name}, timed by CUDA events"
    path = op_cache.obtain()
    origin = "came with layerclock" if path.parent == PACKAGE else "compiled here"
    yield "Marker op", f"for {op_cache.describe(op_recipe.facts())}, {origin}: {path}"
    for name in filter(find_spec, ("keras", "tf_keras")):
        try:
            check_keras(library := importlib.import_module(name))
            framework.find_libraries()
        except (ImportError, AttributeError, LayerclockError) as error:
            yield name, FAILED + gist(error)
            continue
        yield from (("Note", caveat) for caveat in keras_caveats(library))
        for execution in ("graph", "xla"):
            try:
                fault = self_test.failure(framework, library, execution)
            except Exception as error:
                fault = gist(error)
            title = f"{name}, {EXECUTION_NAMES[execution]}"
            yield "Self-test", f"{FAILED}{title}: {fault}" if fault else f"passed: {title}"
