"""One layer alone in a jitted step, set up as it would run inside a model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerclock._frameworks.jax import instrumenting, labels
from layerclock._frameworks.jax.modules.outline import new_part
from layerclock._frameworks.jax.session import sessions
from layerclock._frameworks.jax.tracker import thread
from layerclock._microbench.runner import Settings, ballast_bytes
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


class Pure(NamedTuple):
    """A layer as a function, which leaves the layer as it is."""

    call: Callable[[Any, Any, Any], Any]  # of its weights, its other state and its inputs
    weights: Any
    state: Any
    params: int | None = None  # if it counts more than its weights


class LayerBench:
    def __init__(
        self, undo: ExitStack, layer: Any, name: str, pure: Pure, inputs: Any, settings: Settings
    ) -> None:
        self._pure, self._settings = pure, settings
        self._holder = new_part(LayerBench)  # stands for the model, which has no row of its own
        self._holder.parts[name] = self._layer = new_part(type(layer))
        self._layer.params = pure.params or sum(each.size for each in jax.tree.leaves(pure.weights))
        self._session = instrumenting.session_for(self._holder, Selection(fused=False))
        undo.enter_context(sessions.isolating(self._session))
        instrumenting.hook_programs()

        ballast = ballast_bytes(_bytes_of(inputs))
        self._arguments = pure.weights, pure.state, inputs, jnp.zeros(ballast // 4 + 1, "float32")
        self.bytes = _bytes_of(self._arguments)
        self._step = jax.jit(self._compute)
        self.step()

    def step(self) -> None:
        """The layer may be part of an instrumented model, whose steps these are not."""
        tracker = thread.tracker
        outer = tracker.untimed, tracker.last_model
        try:
            tracker.untimed = tuple(x for x in sessions.values() if x is not self._session)
            jax.block_until_ready(self._step(*self._arguments))
        finally:
            tracker.untimed, tracker.last_model = outer

    def reset(self) -> None:
        self._session.clear()

    def profile(self) -> Profile:
        return self._session.report(None)

    def _compute(self, weights: Any, state: Any, inputs: Any, ballast: Any) -> Any:
        """As in a model, an op has just made the input, and another reads the output."""
        leaves, structure = jax.tree.flatten(inputs)
        zero = ballast.min()
        floats = {i: x + zero.astype(x.dtype) for i, x in enumerate(leaves) if _is_float(x)}

        def forward(weights: Any, floats: dict[int, Any]) -> Any:
            given = structure.unflatten([floats.get(i, x) for i, x in enumerate(leaves)])
            call: Callable[[], Any] = partial(self._pure.call, weights, state, given)
            parts = [labels.for_layer(self._holder), labels.for_layer(self._layer)]
            return labels.traced_call(parts, call, ((given,), {}))

        def loss(weights: Any, floats: dict[int, Any]) -> Any:
            outputs = jax.tree.leaves(forward(weights, floats))
            squares = (jnp.square(x.astype("float32")).mean() for x in outputs if _is_float(x))
            others = [each for each in outputs if not _is_float(each)]
            return sum(squares, jnp.zeros(())) * (1 + ballast.max()), others

        if not self._settings.training:
            return forward(weights, floats)
        wanted = (0, 1) if self._settings.input_gradient else (0,)
        return jax.value_and_grad(loss, wanted, has_aux=True, allow_int=True)(weights, floats)


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def _bytes_of(arrays: Any) -> int:
    return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(arrays))
