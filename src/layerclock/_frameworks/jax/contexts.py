"""Turn the name stack of an op into the stack of scopes that it runs in."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from layerclock._frameworks.jax import jaxprs, private_jax
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.jax.modules.copies import Bindings, Operands
from layerclock._model.records import Phase
from layerclock._runtime.scopes import Kind, Scope, Stack


class Context:
    """A node of a program's call tree. A cached trace has a node for each place that runs it."""

    def __init__(self, parent: Context | None = None, scope: Scope | None = None) -> None:
        self.parent, self.scope = parent, scope
        self.label: Entered | None = None
        self.stack: Stack = (*(parent.stack if parent else ()), *filter(None, [scope]))
        self.is_backward: bool = bool(parent and parent.is_backward)
        self._is_mapped: bool = bool(parent and parent._is_mapped)  # a call around it is under vmap
        self._bindings: Bindings = parent._bindings if parent else Bindings()
        self._scopes: dict[Hashable, Scope] = parent._scopes if parent else {}
        self._children: dict[Hashable, Context] = {}

    def lineage(self) -> Iterator[Context]:
        """The root first."""
        yield from self.parent.lineage() if self.parent else ()
        yield self

    def within(self, names: Iterable[Any]) -> Context:
        context, is_mapped = self, self._is_mapped
        for element in names:
            if isinstance(element, Entered):
                context = context.entering(element, is_mapped)
            elif isinstance(element, Operands):
                context = context._given(element)
            elif (transform := private_jax.transform_of(element)) == "transpose":
                context = context.in_phase("backward")
            else:
                is_mapped |= transform == "vmap"
        return context

    def in_phase(self, phase: Phase) -> Context:
        if phase not in self._children:
            child = self._children[phase] = Context(self, Scope(Kind.PHASE, phase=phase))
            child.is_backward |= phase == "backward"
        return self._children[phase]

    def mirrored(self) -> Context:
        """Where the gradient of an op here would be, in a backward pass outside all layers."""
        if self.parent is None or all(each.kind is not Kind.LAYER for each in self.stack):
            return self.in_phase("backward")
        return Context(self.parent.mirrored(), self.scope and self.scope.mirrored())

    def stacks_in(self, jaxpr: Any) -> Iterator[Stack]:
        """Those of the labelled ops of a jaxpr that runs here, and of all that it calls."""
        for equation in private_jax.opened(jaxpr).eqns if jaxprs.labels_in(jaxpr) else ():
            inner = self.within(equation.source_info.name_stack.stack)
            yield inner.stack
            for callee in jaxprs.callees(equation.primitive, equation.params):
                is_call = equation.primitive.name in jaxprs.CALLS
                yield from (inner.in_call(equation) if is_call else inner).stacks_in(callee)

    def owner_of_loop(self, stacks: Iterable[Stack]) -> Context:
        """A scan over one stack of layers slices their weights and keeps their results."""
        called = {x.serial: x for stack in stacks for x in stack[len(self.stack) :][:1]}
        scopes = [*called.values(), *(x for x in self.stack if x.kind is Kind.LAYER)]
        is_one_layer = len(called) == 1 < len(scopes) and scopes[0].kind is Kind.LAYER
        return Context(self, scopes[0]) if is_one_layer else self

    def in_call(self, equation: Any) -> Context:
        if id(equation) not in self._children:
            child = self._children[id(equation)] = Context(self)
            child._is_mapped |= "vmap" in map(
                private_jax.transform_of, equation.source_info.name_stack.stack
            )
        return self._children[id(equation)]

    def entering(self, label: Entered, is_mapped: bool = False) -> Context:
        if label not in self._children:
            # The gradient of a checkpoint repeats the names around it.
            is_repeated = any(each.label is label for each in self.lineage())
            self._children[label] = self if is_repeated else self._entered(label, is_mapped)
        return self._children[label]

    def _entered(self, label: Entered, is_mapped: bool) -> Context:
        bindings, scope = self._bindings, label.scope
        if label.module is not None:
            bindings, layer = bindings.resolve(label.module)
            if layer is None:
                return self
            if (label, layer) not in self._scopes:
                fresh = Scope(Kind.LAYER).serial
                self._scopes[label, layer] = replace(
                    scope, subject=weakref.ref(layer), serial=fresh
                )
            scope = self._scopes[label, layer]
        if is_mapped and not label.is_mapped:  # a cached trace has seen one example, not the batch
            scope.input_shape = None
        child = Context(self, scope.mirrored() if self.is_backward else scope)
        child.label, child._bindings = label, bindings
        return child

    def _given(self, operands: Operands) -> Context:
        if operands not in self._children:
            child = self._children[operands] = Context(self)
            child._bindings = self._bindings.given(operands)
        return self._children[operands]
