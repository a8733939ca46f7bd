"""Run each graph that Dynamo compiles within the steps of the models whose modules it calls."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import gpus, hooks, private_torch, tensors
from layerclock._frameworks.torch.compiled import private_dynamo
from layerclock._frameworks.torch.compiled.binding import Binding
from layerclock._frameworks.torch.compiled.outline import Outline
from layerclock._frameworks.torch.compiled.private_dynamo import evaluate
from layerclock._frameworks.torch.compiled.programs import Run, running
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.registry import guarded

_MOST_USES = 4096  # of one graph. A module that is made anew for each call is another use each time.
_NO_MARKERS = (
    "Some compiled code has no markers, so it is timed as a whole. They need the backend "
    "'inductor', without CUDA graphs or cpp_wrapper."
)


class _Use(NamedTuple):
    """What a graph means to one model, when it is called with certain modules from one place."""

    anchors: list[weakref.ref[Any]]
    binding: Binding | None  # None if it calls nothing of the model
    subject: weakref.ref[Any] | None = None  # the model or its part, if the graph holds that call
    parts: Sequence[weakref.ref[Any]] = ()  # the model's other modules in it


class _Call(NamedTuple):
    uses: list[_Use]
    batch: Any


class Graph:
    """It takes the place of what the backend has returned. Dynamo does not look into it."""

    def __init__(self, compiled: Function, outline: Outline, its_globals: dict[str, Any]) -> None:
        self._compiled, self._outline, self._globals = compiled, outline, its_globals
        self._anchors = list(dict.fromkeys(call.source.anchor for call in outline.calls))
        self._gpu_input: int | None = None

    def __call__(self, *args: Any) -> Any:
        call = self._look_up() if sessions else None
        return self._enter(call, 0, args) if call else self._compiled(*args)

    def _enter(self, call: _Call, first: int, args: Any) -> Any:
        """Begin the calls that Dynamo has taken into the graph, where no hook sees them."""
        for index, use in enumerate(call.uses[first:], first):
            if use.binding and use.subject and (subject := use.subject()) is not None:
                with hooks.begin_compiled_call(use.binding.replica.session, subject, call.batch):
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
        self._end(call, run, outputs)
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
    def _end(self, call: _Call, run: Run, outputs: Any) -> None:
        run.hand_on(outputs)
        for use in () if run.programs else call.uses:
            session = use.binding and use.binding.replica.session
            if isinstance(session, TorchSession) and use.parts:
                session.compile_notes[_NO_MARKERS] = None
                for part in use.parts:
                    session.tree.explain(part(), "is in compiled code that is timed as a whole")
        thread.tracker.collect_if_between_steps()

    @guarded
    def _look_up(self) -> _Call | None:
        tracker = thread.tracker
        timed = [x for x in list(sessions.values()) if not (x.stopped or x in tracker.untimed)]
        if not (timed and self._anchors) or thread.in_handed_module:
            return _Call([], None) if tracker.positions else None
        with private_dynamo.variables_of_caller(self._globals) as variables:
            anchors = [_module_at(each, variables) for each in self._anchors]
            uses = [self._use_for(session, anchors, variables) for session in timed]
            has_call = any(use.subject for use in uses)
            return _Call(uses, tensors.batch_in(variables["L"]) if has_call else None)

    def _use_for(self, session: TorchSession, anchors: list[Any], variables: Any) -> _Use:
        replica = session.replicas[0]
        at = thread.tracker.positions.get(replica)
        outside = at.attribution if at else replica.attribution
        known: dict[Hashable, _Use] = session.compiled_graphs.setdefault(self, {})
        use = known.get(key := (outside, *map(id, anchors)))
        if use is None or any(old() is not new for old, new in zip(use.anchors, anchors, strict=True)):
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
        if not held or outside.sealed:
            return _Use(references, None)
        subject, whole = None, outside
        if outside.caller is None:
            outermost = [modules[index] for index in held if calls[index].parent not in held]
            subject = outermost[0] if len(outermost) == 1 else session.model()
            whole = outside.in_layer(subject)
        binding = Binding(self._outline, modules, session.replicas[0], outside, whole)
        payer = whole.caller and whole.caller.layer()
        parts = [weakref.ref(modules[index]) for index in held if modules[index] is not payer]
        return _Use(references, binding, None if subject is None else weakref.ref(subject), parts)


def _module_at(expression: str, variables: dict[str, Any]) -> Any:
    return private_torch.uncompiled(evaluate(expression, variables))
