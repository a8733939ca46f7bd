"""Every private name of the legacy `tf_keras` that layerclock uses."""

from __future__ import annotations

import inspect
import weakref
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine.compile_utils import LossesContainer, MetricsContainer
from tf_keras.src.engine.keras_tensor import KerasTensor
from tf_keras.src.optimizers.optimizer import _BaseOptimizer

from layerclock._frameworks.keras import optimizer_state
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function, patch, patch_all
from layerclock._frameworks.tensorflow import private_tf
from layerclock._model.records import Phase

_Layer, _Metric, _Model = tf_keras.layers.Layer, tf_keras.metrics.Metric, tf_keras.Model
_OPTIMIZERS = (_BaseOptimizer, tf_keras.optimizers.legacy.Optimizer)


class _Legacy(KerasLibrary):
    module, node_type = tf_keras, _Layer

    def hook_layer_calls(self, undo: ExitStack, hook: Function) -> None:
        patch(undo, _Layer, "__call__", hook)

    def hook_single_steps(self, undo: ExitStack, hook: Function) -> None:
        """Each step is handed to the strategy, as a closure that knows its model."""

        def run(original: Function, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
            step = getattr(args[0], "python_function", args[0]) if args else None
            is_step = getattr(step, "__name__", "") == "run_step" and "args" in kwargs
            if not (is_step and step.__module__ == _Model.__module__):
                return original(strategy, *args, **kwargs)
            model = inspect.getclosurevars(step).nonlocals["model"]  # type: ignore[arg-type]
            batch = kwargs["args"][0]
            return hook(weakref.ref(model), lambda _: original(strategy, *args, **kwargs), batch)

        patch_all(undo, private_tf.STRATEGY_RUNS, run)

    def phase_methods(self) -> dict[Phase, list[tuple[type, str]]]:
        """A metric binds its methods as it is made, so it can be followed only from outside."""
        losses = self.definitions(tf_keras.losses.Loss, "__call__")
        return {
            "loss": [(_Model, "compute_loss"), (LossesContainer, "__call__"), *losses],
            "optimizer": list(
                {each for base in _OPTIMIZERS for each in self.definitions(base, "apply_gradients")}
            ),
            "metrics": [
                (_Model, "compute_metrics"),
                (MetricsContainer, "update_state"),
                (_Metric, "__call__"),
            ],
        }

    def is_symbolic(self, args: Any, kwargs: Any) -> bool:
        return any(isinstance(each, KerasTensor) for each in tf.nest.flatten((args, kwargs)))

    def is_validating(self, model: Any) -> bool:
        return getattr(model, "_eval_data_handler", None) is not None

    def samples_seen(self, model: Any) -> float:
        """The mean loss is weighted by the batch size."""
        mean = getattr(model.compiled_loss, "_loss_metric", None)
        return 0.0 if mean is None else float(mean.count.numpy())

    def steps_per_execution(self, model: Any) -> int:
        with tf.init_scope():
            steps = getattr(model, "_steps_per_execution", None)
            return 1 if steps is None else int(steps.numpy())

    def parts_of(self, layer: Any) -> list[Any]:
        parts = layer._flatten_layers(recursive=False, include_self=False)
        return [part for part in parts if not isinstance(part, _Metric)]

    def weights_of(self, layer: Any) -> list[Any]:
        try:
            return list(layer.weights)
        except ValueError:  # a model that is not built
            return []

    def optimizer_state(self, holder: Any) -> list[tuple[tuple[Any, ...], Any]]:
        """These optimizers know a weight only by its unique id."""
        if not isinstance(holder, _OPTIMIZERS):
            return []
        if (inner := getattr(holder, "inner_optimizer", None)) is not None:
            return self.optimizer_state(inner)
        if hasattr(holder, "_slots"):
            return [((key,), each) for key, own in holder._slots.items() for each in own.values()]
        owned = optimizer_state.owners(
            holder, self.state_of(holder), list(getattr(holder, "_index_dict", ()))
        )
        return [((key,), variable) for key, variable in owned if key is not None]

    def state_of(self, holder: Any) -> list[Any]:
        if isinstance(holder, _OPTIMIZERS):
            variables = holder.variables
            return list(variables if isinstance(variables, list) else variables())
        if not isinstance(holder, _Layer):
            return []
        return [v for each in (holder, *holder.metrics) for v in self.weights_of(each)]

    def global_state(self) -> list[Any]:
        return [getattr(tf_keras.src.backend._SEED_GENERATOR, "generator", None)]

    def pending_losses(self, layer: Any) -> list[Any]:
        return [layer._losses]

    def built_input_shapes(self, layer: Any) -> list[Any]:
        if layer._inbound_nodes:
            return [tensor.shape for tensor in tf.nest.flatten(layer.get_input_at(0))]
        return [shape for shape in tf.nest.flatten(layer._build_input_shape) if shape is not None]


LIBRARY = _Legacy()
