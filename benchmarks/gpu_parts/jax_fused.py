"""Markers after fusion against planted costs, where there is no TensorFlow to put them in.

`instrument` takes no JAX model, so this labels a function itself and runs the pass on JAX's hook.
"""

import weakref
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend import xla

from gpu_parts import jax_handlers, planted
from gpu_parts.check import Check
from gpu_parts.jax_handlers import COUNTS
from layerclock._frameworks.xla import marking
from layerclock._frameworks.xla.source import Body, Source, SourceOp, label
from layerclock._runtime.kernels import Group
from layerclock._runtime.positions import locate
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

ANATOMY = SimpleNamespace(
    name_of=lambda _: "planted",
    is_built=lambda _: True,
    named_parts=lambda holder: list(vars(holder).items()),
    is_leaf=lambda layer: not vars(layer),
    count_params=lambda _: 0,
    caveat_for=lambda _: None,
    still_holds=lambda *_: True,
)


class Layer:
    def __init__(self, **parts: Any) -> None:
        vars(self).update(parts)


def layers_of_products(x: Any, matrix: Any) -> Any:
    for number, count in enumerate(COUNTS.values()):
        with jax.named_scope(label(number)):
            x = planted.multiply(x, matrix, count)
    return x


def source_of(model: Layer, session: Session) -> Source:
    call, source = Scope(Kind.LAYER, weakref.ref(model)), Source(False, bodies=[Body({})])
    stacks = [(call,), *((call, Scope(Kind.LAYER, weakref.ref(x))) for x in vars(model).values())]
    source.groups = [Group(locate(stack, {id(model): session}), stack[-1]) for stack in stacks]
    source.body_of_group = [0] * len(stacks)
    source.ops = [SourceOp(group, (), "product", 1) for group in range(1, len(stacks))]
    return source


class Multiplier(jax_handlers.Multiplier):
    marked = staticmethod(jax.jit(layers_of_products))

    def step(self) -> None:
        self._last = self.marked(*self._operands)


def run(check: Check) -> None:
    jax_handlers.set_up(check)
    model = Layer(**{name: Layer() for name in COUNTS})
    session = Session(model, Selection(), ANATOMY)
    source, operands = source_of(model, session), planted.operands(check)
    untouched = np.asarray(jax.jit(lambda *each: layers_of_products(*each))(*operands))

    def rewrite(module: bytes) -> bytes | None:
        is_whole = (
            b"jit_layers_of_products" in module[:64]
        )  # and not one kernel that is being tuned
        return marking.mark(module, source, 1)[0] if is_whole else None

    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(rewrite, name="layerclock", stage=stage)
    multiplier = Multiplier(check)
    is_same = np.array_equal(multiplier.marked(*operands), untouched)
    check.save("results", {"same bits": is_same}, None if is_same else "they differ when marked")
    product = planted.product_seconds(check, multiplier, share=0.5)
    multiplier.wait()
    profile = session.report(None)
    figures = {name: (n, profile[name].forward.median / product) for name, n in COUNTS.items()}
    planted.judge(check, "XLA, after fusion", figures)
    planted.check_profile(check, "XLA, after fusion", profile)
