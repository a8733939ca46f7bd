"""Charge each autograd node to the scope that made it. No gradient is touched.

A node's time runs until the next node starts. So it includes adding its results to the weights'
gradients, which the engine does at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from layerclock import _core
from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import node_observer, node_owners, private_torch
from layerclock._frameworks.torch.costs.counter import Counter
from layerclock._frameworks.torch.node_owners import FORGOTTEN, NOWHERE, Frame, Labels
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import native_of, thread
from layerclock._runtime import positions, sampling
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.positions import Position, Positions
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

_BACKWARD = Scope(Kind.PHASE, phase="backward")
_REDUCE = Scope(Kind.PHASE, phase="reduce", in_own_loop=True)


def install(undo: ExitStack) -> None:
    hook = Patch(undo, *private_torch.BACKWARD_PASS)

    def run(original: Function, args: Any, kwargs: Any) -> Any:
        return (
            original(*args, **kwargs) if hook.is_buried else _run_backward(original, args, kwargs)
        )

    hook.apply(private_torch.stand_in(hook.original, run))


def _run_backward(original: Function, arguments: Any, kwargs: Any) -> Any:
    roots, *args = arguments
    create_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    keeps_graph = bool(args[1] if len(args) > 1 else kwargs.get("keep_graph"))
    counters = _counters() if TorchSession.have_counted else []
    for counter, _ in counters:
        counter.begin_backward(args[0] if args else ())
    with _Pass() as backward_pass:
        backward_pass.begin(roots, create_graph)
        gradients = original(roots, *args, **kwargs)
        if backward_pass.native:
            backward_pass.native.finish()
    for counter, at in counters:
        counter.end_backward(at, keeps_graph)
    return gradients


def _counters() -> list[tuple[Counter, Position | None]]:
    """None for a pass that is a part of a layer's work, or of another pass."""
    tracker = thread.tracker
    counting = (each for each in list(sessions.values()) if not tracker.in_backward)
    found = [(x.counter, tracker.positions.get(x.replicas[0])) for x in counting if x.counter]
    return [(counter, at) for counter, at in found if not (at and at.attribution.caller)]


def _callback(function: Function, *args: Any) -> Function:
    """For the engine to call, which a compiled function may have started."""
    return partial(private_torch.outside_compiler, function, *args)


class _Pass:
    def __init__(self) -> None:
        self.native: _core.BackwardPass | None = None
        self._tracker = thread.tracker
        self._outer, self._is_nested = self._tracker.positions, self._tracker.in_backward
        self._start: Positions = {}
        self._outer_start = self._tracker.backward_start
        self._timed: list[TorchSession] = []
        self._handles: list[Any] = []
        self._seen: set[Any] = set()
        self._open_scopes = len(self._tracker.open_scopes)
        self._has_started = self._has_ended = False

    def __enter__(self) -> _Pass:
        return self

    @guarded
    def begin(self, roots: Any, create_graph: bool) -> None:
        tracker = self._tracker
        tracker.in_backward = True
        self._timed = [
            each
            for each in list(sessions.values())
            if each not in tracker.untimed
            and (each.awaits_backward or each not in tracker.skipping)
        ]
        if not (self._timed or self._outer):
            return
        self._start = tracker.backward_start = positions.enter(self._outer, _BACKWARD, self._timed)
        tracker.move_to(self._start)
        if not create_graph and all(each.attribution.sealed for each in self._start.values()):
            return
        move = _callback(self._move)
        self.native = _core.BackwardPass(thread.cursor, private_torch.next_node_number, move)
        if node_observer.is_available() and not (create_graph or Labels.exist):
            self.native.observe()
        else:
            hook = partial(self._hook_nodes, self.native, roots, create_graph)
            tracker.in_a_break(partial(_core.run_as_pause, hook))

    @_core.repeat_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._has_ended, tracker = True, self._tracker
        if self.native:
            self.native.stop()
            self.native = None  # it holds this object, where the garbage collector cannot see
        if self._handles:
            tracker.in_a_break(partial(_core.run_as_pause, self._unhook_nodes))
        tracker.in_backward, tracker.backward_start = self._is_nested, self._outer_start
        del tracker.open_scopes[self._open_scopes :]  # of an optimizer that raised
        if self._start:
            tracker.move_to(self._outer, None, failed=kind is not None)
            tracker.forget_old_moves()
        for session in () if self._is_nested else self._timed:
            session.awaits_backward = False
        sampling.passed_backward(tracker)
        tracker.collect_if_between_steps()

    def _hook_nodes(self, native: _core.BackwardPass, roots: Any, create_graph: bool) -> None:
        """Without the observer, and for nodes of other threads, whose numbers say nothing here."""
        starts = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
        for node in node_owners.nodes_behind(starts, self._seen):
            if (number := private_torch.number_of(node)) is None:
                continue
            hook: Function = partial(native.before_node, number)
            if frame := node_owners.label_of(node):
                hook = _callback(self._before_labelled_node, frame)
            self._handles.append(node.register_prehook(hook))
            if create_graph:
                self._handles.append(node.register_hook(_callback(self._label_new_nodes)))

    def _unhook_nodes(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._seen.clear()

    def _before_labelled_node(self, frame: Frame, _: Any) -> None:
        self._move(frame, None)

    @guarded
    def _move(
        self, frame: Frame | None, attribution: Attribution | None
    ) -> tuple[_core.Cursor, _core.CallNode | None] | None:
        """On a GPU this runs in the engine's own thread, where a checkpoint calls modules too."""
        if self._has_ended:  # Ctrl-C has kept a hook from being removed
            return None
        tracker = thread.tracker = self._tracker
        if not self._has_started:
            self._has_started = True
            private_torch.after_last_node(_callback(self._after_last_node))
        for session in self._timed if frame is FORGOTTEN else ():
            session.complain(
                "A backward pass reached further back than the calls that layerclock remembers. "
                "Its oldest part is counted outside layers."
            )
        forward, gpus, replica = (frame or NOWHERE).at(attribution), *(frame or NOWHERE)[1:]
        mirror = {each: start.mirror_of(forward.get(each)) for each, start in self._start.items()}
        if gpus:  # the marker closes the work before it, so it stays on that work's GPU
            tracker.gpus = gpus | tracker.gpus
        tracker.move_to(mirror)
        if gpus:
            tracker.gpus = tracker.gpus | gpus
            tracker.positions = mirror
        start = self._start.get(replica) if replica and replica is tracker.frame.replica else None
        is_mirrored = start is not None and mirror[start.replica] is not start
        return thread.cursor, native_of(start.attribution) if start and is_mirrored else None

    @guarded
    def _after_last_node(self) -> None:
        """`DistributedDataParallel` now waits for the other ranks."""
        waiting = [each for each in self._timed if each.waits_for_ranks and not self._is_nested]
        self._tracker.move_to(
            {
                each: start.enter(_REDUCE)
                if each.session in waiting and (start.in_step or each.session.follows_updates)
                else start
                for each, start in self._start.items()
            }
        )

    @guarded
    def _label_new_nodes(self, gradients: Sequence[Any], _: Any) -> None:
        """For a second derivative."""
        ends = (each.grad_fn for each in gradients if each is not None)
        owner = Frame(self._tracker.positions, self._tracker.gpus)
        node_owners.label(node_owners.nodes_behind(ends, self._seen), owner)
