"""Every private name of Keras 3 that layerclock uses on any backend."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.optimizers.base_optimizer import BaseOptimizer

from layerclock._frameworks.keras import optimizer_state
from layerclock._frameworks.keras.library import KerasLibrary, leaves_of
from layerclock._frameworks.patching import Function
from layerclock._model.records import Phase


class Keras3(KerasLibrary):
    """What holds on any backend. Each backend has a module with an instance, as `LIBRARY`."""

    module, node_type = keras, keras.Operation

    def hook_layer_calls(self, undo: ExitStack, hook: Function) -> None:
        def call_operation(original: Function, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            """One such as `x + y` has a row if it is part of a functional model."""
            if isinstance(operation, keras.Layer) or not getattr(operation, "_inbound_nodes", None):
                return original(operation, *args, **kwargs)
            return hook(original, operation, *args, **kwargs)

        def call_statelessly(
            original: Function,
            layer: Any,
            /,
            trainable_variables: Any,
            non_trainable_variables: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            """It bypasses `__call__`. `hook` sees the inputs and outputs without the state."""
            state, new_state = (trainable_variables, non_trainable_variables), list[Any]()

            def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
                outputs, *new_state[:] = original(layer, *state, *args, **kwargs)
                return outputs

            return hook(call, layer, *args, **kwargs), *new_state

        self.patch(undo, keras.Layer, "__call__", hook)
        self.patch(undo, keras.Layer, "stateless_call", call_statelessly)
        self.patch(undo, keras.Operation, "__call__", call_operation)

    def phase_methods(self) -> dict[Phase, list[tuple[type, str]]]:
        base = self.defining("_compute_loss")
        losses = self.definitions(keras.Loss, "__call__")
        metrics = self.definitions(keras.Metric, "update_state", "result")
        return {
            "loss": [(base, "_compute_loss"), (base, "compute_loss"), *losses],
            "optimizer": self.definitions(BaseOptimizer, "apply", "apply_gradients"),
            "metrics": [(base, "compute_metrics"), *metrics],
        }

    def is_symbolic(self, args: Any, kwargs: Any) -> bool:
        return bool(any_symbolic_tensors(args, kwargs))

    def model_of(self, callbacks: Any) -> Any:
        """On JAX, its public `model` copies all the state of a `fit` back into the model."""
        return getattr(callbacks, "_model", None)

    def is_validating(self, model: Any) -> bool:
        return getattr(model, "_eval_epoch_iterator", None) is not None

    def steps_per_execution(self, model: Any) -> int:
        return int(getattr(model, "steps_per_execution", 1))

    def samples_seen(self, model: Any) -> float:
        """Keras's own steps weight the mean loss by their batch size. Another's may not."""
        steps = (model.train_step, model.test_step)
        is_own = all(each.__module__.startswith("keras.") for each in steps)
        count = model._loss_tracker.count if is_own and model._loss_tracker else None
        # Within an epoch on JAX, the model has handed its values over to the step function.
        with suppress(RuntimeError):  # a step there may also fail late, which is the user's to hear
            return 0.0 if count is None or count._value is None else float(count.numpy())
        return 0.0

    def parts_of(self, layer: Any) -> list[Any]:
        if isinstance(layer, keras.Function):
            return [*layer.operations, *layer._layers]
        if isinstance(layer, keras.Sequential):
            return list(layer.layers)
        parts = list(getattr(layer, "_layers", ()))
        if not parts or layer._tracker.config["layers"][1] is not layer._layers:
            return parts
        # Keras goes on listing a layer whose attribute has been deleted or given to another.
        values = [value for name, value in vars(layer).items() if name != "_layers"]
        gone = layer._tracker.stored_ids["layers"].difference(map(id, leaves_of(values)))
        return [part for part in parts if id(part) not in gone]

    def weights_of(self, layer: Any) -> list[Any]:
        return list(getattr(layer, "weights", ()))

    def optimizer_state(self, holder: Any) -> list[tuple[tuple[Any, ...], Any]]:
        """On PyTorch, a layer's weights are known by the parameters that they wrap."""
        if not (isinstance(holder, BaseOptimizer) and holder.built):
            return []
        owned = optimizer_state.owners(holder, holder._variables, holder._trainable_variables)
        return [
            ((id(weight), id(getattr(weight, "_value", weight))), variable)
            for weight, variable in owned
            if weight is not None
        ] + self.optimizer_state(getattr(holder, "inner_optimizer", None))

    def state_of(self, holder: Any) -> list[Any]:
        if isinstance(holder, keras.random.SeedGenerator):
            variables = [holder.state]
        elif isinstance(holder, keras.Layer | keras.Metric | BaseOptimizer):
            variables = holder.variables
        else:
            variables = [holder] if isinstance(holder, keras.Variable) else []
        return [each for each in variables if each._value is not None]

    def global_state(self) -> list[Any]:
        return [global_state.get_global_attribute("global_seed_generator")]

    def pending_losses(self, layer: Any) -> list[Any]:
        return [layer._losses, layer._loss_ids] if isinstance(layer, keras.Layer) else []

    def built_input_shapes(self, layer: Any) -> list[Any]:
        if isinstance(layer, keras.Function):
            return [tensor.shape for tensor in layer.inputs]
        if layer._inbound_nodes:
            return [tensor.shape for tensor in layer._inbound_nodes[0].input_tensors]
        return [shape for shape in (layer._build_shapes_dict or {}).values() if shape is not None]
