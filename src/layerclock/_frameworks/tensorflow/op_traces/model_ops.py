"""`layerclock.ops`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._errors import LayerclockError
from layerclock._frameworks import op_listing
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.keras.single_layer.layer_inputs import training_flag
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow.isolated_run import (
    IsolatedRun,
    require_eager,
    stand_in_loss,
    trainable_variables,
)
from layerclock._frameworks.tensorflow.layer_bench import Runner
from layerclock._frameworks.tensorflow.op_traces import op_trace
from layerclock._model.ops import Ops
from layerclock._model.records import Execution, Mode


def ops(model: Any, x: Any, y: Any, layer: Any, training: bool, execution: Execution | None) -> Ops:
    require_eager("ops")
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is not None and strategy.num_replicas_in_sync > 1:
        raise LayerclockError(
            "ops runs one replica. Make a copy of the model outside the strategy."
        )
    batch = _as_tensors(x), None if y is None else _as_tensors(y)
    step, notes = _step_of(model, y is not None, training, layer)
    with ExitStack() as undo:
        mode: Mode = "train" if training else "predict"
        run = IsolatedRun(undo, model, step, batch, mode, execution or _execution_of(model))
        wanted = op_listing.warm_up(run, layer)
        space = op_trace.trace(run.step, op_listing.STEPS)
        profile = run.profile()
        runs = op_trace.runs_in(space, profile.step_host is not None)
        return op_listing.listed(
            replace(profile, notes=(*profile.notes, *notes)), runs, run, wanted
        )


def _as_tensors(batch: Any) -> Any:
    op_listing.check_is_one_batch(batch, tf.data.Dataset)
    runner = Runner()
    if isinstance(batch, list | tuple) and not any(map(runner.is_example, tf.nest.flatten(batch))):
        batch = np.asarray(batch)

    def convert(value: Any) -> Any:
        return value if value is None or tf.is_tensor(value) else runner.example(np.asarray(value))

    return tf.nest.map_structure(convert, batch)


def _execution_of(model: Any) -> Execution:
    if getattr(model, "run_eagerly", False):
        return "eager"
    return "xla" if getattr(model, "jit_compile", False) else "graph"


def _step_of(
    model: Any, has_labels: bool, training: bool, layer: Any
) -> tuple[Function, list[str]]:
    """The layers do the same without the optimizer and the metrics, which run only if asked for."""
    options = training_flag(model, training)
    if not training:
        return lambda x, _: model(x, **options), []
    if (library := libraries.of(model)) and library.has_own_train_step(model):
        return lambda x, y: model.train_step(x if y is None else (x, y)), []
    has_loss = has_labels and getattr(model, "loss", None) is not None

    phase = layer if isinstance(layer, str) else None
    optimizer = _optimizer_of(model) if phase == "optimizer" else None

    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = model(x, **options)
            loss = model.compute_loss(x, y, outputs) if has_loss else stand_in_loss(outputs)
        if optimizer is not None:
            weights = model.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss
        gradients = tape.gradient(loss, trainable_variables(model))
        if phase == "metrics" and has_loss:
            return gradients, model.compute_metrics(x, y, outputs, None)
        return loss, gradients

    return step, [] if has_loss else [op_listing.stand_in_note(has_labels)]


def _optimizer_of(model: Any) -> Any:
    """A copy, unless it has been built: that would tie it to the weights that are trained now."""
    if (optimizer := getattr(model, "optimizer", None)) is None or not libraries.of(model):
        raise LayerclockError("This model has no optimizer to list. Compile it with one first.")
    if getattr(optimizer, "built", False):
        return optimizer
    return type(optimizer).from_config(optimizer.get_config())
