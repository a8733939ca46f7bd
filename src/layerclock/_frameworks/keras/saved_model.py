"""Load a `.keras` file, and make steps for it out of generated input."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from layerclock._errors import LayerclockError, gist, optional_import
from layerclock._frameworks.keras.executions import compile_options
from layerclock._frameworks.patching import Function
from layerclock._model.records import Execution


def root_cause(error: Exception) -> str:
    while isinstance(error.__cause__ or error.__context__, Exception):
        error = error.__cause__ or error.__context__  # type: ignore[assignment]
    return gist(error)


def load(path: str) -> Any:
    if not os.path.isfile(path):
        raise LayerclockError(f"There is no file {path!r}. Check the path.")
    if not path.endswith(".keras"):
        raise LayerclockError(
            f"{path!r} is not a .keras file, the one format with a safe mode. Save it as one."
        )
    if not zipfile.is_zipfile(path):
        raise LayerclockError(f"{path!r} is cut short or is not a Keras model. Save it again.")
    keras = _import_keras()
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise LayerclockError(
            f"{path!r} cannot be loaded in safe mode. If it has code of its own, load it in a "
            f"script and use `layerclock run`. Keras says: {root_cause(error)}"
        ) from error


def _import_keras() -> Any:
    try:
        return optional_import("keras", "Timing a model")
    except LayerclockError as error:
        if find_spec("keras") is None:
            raise
        raise LayerclockError(
            f"Keras cannot load its backend: {root_cause(error)}. Install that, or set "
            "KERAS_BACKEND to tensorflow, jax or torch, whichever you have."
        ) from error


def generated_input(
    model: Any, random_values: Function, batch_size: int, shapes: Sequence[tuple[int, ...]]
) -> Any:
    import keras

    declared = getattr(model, "inputs", None) or [keras.Input(shape) for shape in shapes]
    if not declared or (shapes and len(shapes) != len(declared)):
        wanted = f"its {len(declared)} inputs" if declared else "its inputs"
        raise LayerclockError(f"Give --input-shape once for each of {wanted}, such as 224,224,3.")
    values = []
    for index, spec in enumerate(declared):
        shape = (spec.shape[0] or batch_size, *(shapes[index] if shapes else spec.shape[1:]))
        if None in shape:
            raise LayerclockError(f"An input has the shape {spec.shape[1:]}. Give --input-shape.")
        values.append(random_values(shape, spec.dtype, model))
    structure = getattr(model, "input", None) if getattr(model, "inputs", None) else None
    if structure is None:
        return values[0] if len(values) == 1 else values
    return keras.tree.pack_sequence_as(structure, values)


def step_of(model: Any, x: Any, mode: str, execution: Execution | None) -> Any:
    import keras

    def mean_square(_: Any, output: Any) -> Any:
        return keras.ops.mean(keras.ops.square(output))

    settings = compile_options(keras, execution)
    if mode == "predict":
        model.compile(**settings)
        return lambda: model.predict_on_batch(x)
    outputs = model(x)
    if not model.trainable_weights:
        raise ValueError("it has no trainable weights. Use --mode predict.")
    y = keras.tree.map_structure(keras.ops.zeros_like, outputs)
    loss = keras.tree.map_structure(lambda _: mean_square, outputs)
    model.compile(keras.optimizers.Adam(1e-6), loss, **settings)
    return lambda: model.train_on_batch(x, y)
