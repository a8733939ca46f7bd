"""One Keras layer alone, set up as it would run inside a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from layerclock._frameworks.keras.restore_state import restoring_random_state
from layerclock._frameworks.keras.single_layer import layer_inputs
from layerclock._frameworks.keras.single_layer.runner import KerasRunner
from layerclock._frameworks.torch import isolated_run
from layerclock._frameworks.torch.layer_bench import Holder, ModuleBench
from layerclock._microbench.runner import Bench, Settings


class Runner(KerasRunner):
    executions = ("eager",)
    misfits = (ValueError, RuntimeError)

    def start(self, undo: ExitStack, layer: Any, inputs: Any, settings: Settings) -> Bench:
        flag = layer_inputs.training_flag(layer, settings.training)

        def call(layer: Any, inputs: Any) -> Any:
            args, kwargs = layer_inputs.as_arguments(layer, inputs)
            return layer(*args, **kwargs, **flag)

        holder = Holder(layer.name.replace(".", "_"), layer, call)
        if not layer.built:  # then it is a copy
            with torch.no_grad():
                holder(inputs)
        return ModuleBench(undo, holder, inputs, settings)

    @contextmanager
    def restoring_random_state(self) -> Iterator[None]:
        with restoring_random_state(), isolated_run.restoring_random_state():
            yield
