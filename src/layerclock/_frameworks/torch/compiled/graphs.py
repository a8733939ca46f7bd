"""Run each graph that Dynamo compiles within the steps of the models whose modules it calls."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from itertools import takewhile
from typing import Any, NamedTuple

from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import gpus, hooks, optimizers, private_torch, tensors
from layerclock._frameworks.torch.compiled import private_dynamo
from layerclock._frameworks.torch.compiled.binding import Binding
from layerclock._frameworks.torch.compiled.outline import Outline
from layerclock._frameworks.torch.compiled.private_dynamo import evaluate
from layerclock._frameworks.torch.compiled.programs import Run, running
from layerclock._frameworks.torch.session import IN_WHOLE, TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.registry import guarded

_MOST_USES = 4096  # of one graph, as a module may be made anew for each call
_NO_MARKERS = (
    "Some compiled code has no markers, so it is timed as a whole. They need the backend "
    "'inductor', without CUDA graphs or cpp_wrapper."
)
_NO_MODULES = "The modules of some compiled code were not found, so it is its caller's work."


class _Use(NamedTuple):
    """What a graph means to one model, when it is called with certain modules from one place."""

    session: TorchSession
    anchors: list[weakref.ref[Any]]
    binding: Binding | None  # None if it calls nothing of the model
    subject: weakref.ref[Any] | None  # the model or its part, if the graph holds that call
    unexplained: list[LayerNode]  # the layers in it, which need a note if it has no markers

    def is_for(self, anchors: list[Any]) -> bool:
        """Another module may have got the id of one that is gone."""
        return all(old() is new for old, new in zip(self.anchors, anchors, strict=True))


class _Call(NamedTuple):
    uses: list[_Use]
    batch: Any


class Graph:
    """It takes the place of what the backend has returned. Dynamo does not look into it."""

    def __init__(self, compiled: Function, outline: Outline, its_globals: dict[str, Any]) -> None:
        self._compiled, self._outline, self._globals = compiled, outline, its_globals
        self._anchors = list(dict.fromkeys(call.source.anchor for call in outline.calls))
        self._has_owners = outline.has_owners
        self._gpu_input: int | None = None

    def __call__(self, *args: Any) -> Any:
        call = self._look_up() if sessions else None
        return self._enter(call, 0, args) if call else self._compiled(*args)

    def _enter(self, call: _Call, first: int, args: Any) -> Any:
        """Begin the calls that Dynamo has taken into the graph, where no hook sees them."""
        for index, use in enumerate(call.uses[first:], first):
            if use.subject and (subject := use.subject()) is not None:
                with hooks.begin_compiled_call(use.session, subject, call.batch):
                    return self._enter(call, index + 1, args)
        outer, run = running.run, Run([use.binding for use in call.uses if use.binding])
        try:
            running.run = run
            self._begin(args)
            outputs = self._compiled(*args)
        except BaseException:
            thread.tracker.note_compiled()  # in case the caller catches it
            raise
        finally:
            running.run = outer
        self._end(call, run, args, outputs)
        return outputs

    @guarded
    def _begin(self, args: Any) -> None:
        thread.tracker.note_compiled()
        if self._gpu_input is None:  # Dynamo compiles another graph for other devices
            on_gpu = (index for index, each in enumerate(args) if gpus.gpu_of(each) is not None)
            self._gpu_input = next(on_gpu, -1)
        if self._gpu_input >= 0:
            thread.tracker.follow_to_gpu(gpus.gpu_of(args[self._gpu_input]))

    @guarded
    def _end(self, call: _Call, run: Run, args: Any, outputs: Any) -> None:
        run.hand_on(outputs)
        for counter in thread.tracker.counters():
            if private_dynamo.is_in_compiled_autograd() or not (
                run.programs or _only_passes_on(args, outputs)
            ):
                counter.note_unlisted_code()
        for use in () if run.programs else call.uses:
            if use.unexplained:
                _explain_missing_markers(use)
        thread.tracker.collect_if_between_steps()

    @guarded
    def _look_up(self) -> _Call | None:
        tracker = thread.tracker
        timed = [x for x in list(sessions.values()) if not (x.stopped or x in tracker.untimed)]
        if not (timed and self._has_owners) or thread.in_handed_module:
            return _Call([], None) if tracker.positions or tracker.is_counted else None
        with private_dynamo.variables_of_caller(self._globals) as variables:
            try:
                anchors = [_module_at(each, variables) for each in self._anchors]
            except (LookupError, AttributeError):  # a release of Dynamo may drop variables early
                self._has_owners = False
                for session in timed:
                    session.compile_notes[_NO_MODULES] = None
                return None
            uses = [self._use_for(session, anchors, variables) for session in timed]
            has_call = any(use.subject for use in uses)
            return _Call(uses, tensors.batch_in(variables["L"]) if has_call else None)

    def _use_for(self, session: TorchSession, anchors: list[Any], variables: Any) -> _Use:
        replica = session.replicas[0]
        at = thread.tracker.positions.get(replica)
        outside = at.attribution if at else replica.attribution
        known: dict[Hashable, _Use] = session.compiled_graphs.setdefault(self, {})
        use = known.get(key := (outside, *map(id, anchors)))
        if use is None or not use.is_for(anchors):
            if len(known) >= _MOST_USES:
                known.clear()
            thread.tracker.in_a_break(
                lambda: known.update({key: self._bind(session, outside, anchors, variables)})
            )
        return known[key]

    def _bind(
        self, session: TorchSession, outside: Attribution, anchors: list[Any], variables: Any
    ) -> _Use:
        calls, references = self._outline.calls, list(map(weakref.ref, anchors))
        modules = [_module_at(call.source.module, variables) for call in calls]
        held = {index for index, module in enumerate(modules) if session.tree.includes(module)}
        if outside.sealed or not (held or (outside.caller and self._outline.has_loss)):
            return _Use(session, references, None, None, [])
        subject, whole = None, outside
        if outside.caller is None:
            outermost = [modules[index] for index in held if calls[index].parent not in held]
            subject = outermost[0] if len(outermost) == 1 else session.model()
            whole = outside.in_layer(subject)
        binding = Binding(self._outline, modules, session.replicas[0], outside, whole)
        nodes = filter(None, (session.tree.node_of(modules[index]) for index in held))
        inner = [node for node in nodes if node is not whole.caller]
        called = None if subject is None else weakref.ref(subject)
        return _Use(session, references, binding, called, inner)


def run_update(compiled: Function, source: str, its_globals: dict[str, Any], *args: Any) -> Any:
    """A graph of an optimizer. Dynamo has traced the hooks of its `step` away."""
    optimizer = _optimizer_at(source, its_globals) if sessions else None
    return optimizers.run_as_step(optimizer, compiled, args) if optimizer else compiled(*args)


@guarded
def _optimizer_at(expression: str, its_globals: dict[str, Any]) -> Any:
    with private_dynamo.variables_of_caller(its_globals) as variables:
        return evaluate(expression, variables)


def _only_passes_on(args: Any, outputs: Any) -> bool:
    """Inductor writes no program for a graph without work, such as a dropout in evaluation."""
    given = set(map(private_torch.storage_id, tensors.tensors_in(args))) - {None}
    return given.issuperset(map(private_torch.storage_id, tensors.tensors_in(outputs)))


def _explain_missing_markers(use: _Use) -> None:
    use.session.compile_notes[_NO_MARKERS] = None
    for node in use.unexplained:
        node.caveat = IN_WHOLE
        for container in takewhile(lambda above: not above.called, node.ancestors()):
            if container.parent and all(each.caveat for each in container.children):
                container.caveat = IN_WHOLE
    use.unexplained.clear()


def _module_at(expression: str, variables: dict[str, Any]) -> Any:
    return private_torch.uncompiled(evaluate(expression, variables))
