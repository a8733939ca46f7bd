"""What `layerclock.ops` differentiates in a Keras model, and how it updates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from layerclock._errors import LayerclockError
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.keras.single_layer.layer_inputs import training_flag
from layerclock._frameworks.op_listing import check_is_one_batch, stand_in_note
from layerclock._frameworks.torch.isolated_run import stand_in_loss
from layerclock._frameworks.torch.keras.layer_bench import Runner


def loss_of(
    library: KerasLibrary, model: Any, x: Any, y: Any, training: bool, notes: dict[str, None]
) -> Callable[[], Any]:
    """The layers do the same without the optimizer and the metrics, so those are left alone."""
    if not model.built:
        raise LayerclockError("This model is not built. Call it once first.")
    x, y = (_as_tensors(library, each) for each in (x, y))
    has_loss = training and y is not None and getattr(model, "loss", None) is not None
    if training and not has_loss:
        notes[stand_in_note(y is not None)] = None
    if training and library.has_own_train_step(model):
        notes["These are the ops of a call of the model. Its own train_step did not run."] = None

    def loss() -> Any:
        outputs = model(x, **training_flag(model, training))
        return model.compute_loss(x, y, outputs) if has_loss else stand_in_loss(outputs)

    return loss


def update_of(library: KerasLibrary, model: Any) -> Callable[[], None]:
    """A new optimizer like the model's own updates copies of the weights."""
    optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    weights = list(model.trainable_weights)
    copies = [library.module.Variable(x.value.detach().clone(), name=x.name) for x in weights]
    optimizer.build(copies)

    def update() -> None:
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in weights], copies)

    return update


def _as_tensors(library: KerasLibrary, batch: Any) -> Any:
    check_is_one_batch(batch, DataLoader)
    runner, tree = Runner(), library.module.tree
    if isinstance(batch, list | tuple) and not any(map(runner.is_example, tree.flatten(batch))):
        batch = np.asarray(batch)
    return tree.map_structure(lambda each: None if each is None else runner.example(each), batch)
