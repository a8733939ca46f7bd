"""The private names of Keras 3 that only its PyTorch backend needs."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.torch.trainer import TorchEpochIterator
from keras.src.optimizers.base_optimizer import BaseOptimizer

from layerclock._frameworks.keras.private_keras import Keras3
from layerclock._frameworks.patching import Function, Patch, defining_class, patch
from layerclock._frameworks.torch import private_torch


class OnTorch(Keras3):
    def patch(self, undo: ExitStack, owner: Any, name: str, hook: Function) -> None:
        """`torch.compile` must make the same graphs with the hook as without it."""
        made = Patch(undo, owner, name)

        def call(original: Function, args: Any, kwargs: Any) -> Any:
            return original(*args, **kwargs) if made.is_buried else hook(original, *args, **kwargs)

        made.apply(private_torch.stand_in(made.original, call))

    def hook_fetches(self, undo: ExitStack, hook: Function) -> None:
        """`hook(original, iterator)` gets the batches for one call of a step function."""
        patch(undo, defining_class(TorchEpochIterator, "__next__"), "__next__", hook)

    def hook_update_loop(self, undo: ExitStack, hook: Function) -> None:
        """`hook(original, optimizer, gradients, variables, rate)` updates them one by one.

        The usual optimizers override it, to update all at once.
        """
        self.patch(undo, BaseOptimizer, "_backend_update_step", hook)

    def is_symbolic(self, args: Any, kwargs: Any) -> bool:
        """To find a layer's output shape, Keras calls it on tensors that it has made up."""
        return bool(in_symbolic_scope()) or super().is_symbolic(args, kwargs)

    def is_in_call(self) -> bool:
        """Whether this thread is in a Keras layer, or is working out the shape of one's output."""
        return bool(in_symbolic_scope() or global_state.get_global_attribute("current_call_ctx"))

    def weights_updated_by(self, optimizer: Any, given: Any) -> list[Any]:
        """PyTorch's own. `given` are the variables that `apply` has been given, if any."""
        return [each.value for each in given or getattr(optimizer, "_trainable_variables", ())]


LIBRARY = OnTorch()
