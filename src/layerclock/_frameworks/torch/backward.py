"""Charge each autograd node to the place that made it. No gradient is touched.

A node's time runs until the next node starts. So it includes adding its results to the weights'
gradients, which the engine does at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.autograd.function import BackwardCFunction

from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import node_labels, private_torch, shortcuts
from layerclock._frameworks.torch.trail import Mark
from layerclock._frameworks.torch.walker import Walker, sessions, thread

_ACCUMULATES = 2**64 - 1  # the number of a node that adds to a weight's gradient


def install(undo: ExitStack) -> None:
    private_torch.hook_backward_passes(undo, _run_backward)


def _run_backward(original: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    if private_torch.compiler_is_watching():
        return original(roots, *args, **kwargs)
    create_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    backward_pass, failed = _Pass(), True
    try:
        backward_pass.begin(roots, create_graph)
        result = original(roots, *args, **kwargs)
        failed = False
    finally:
        backward_pass.end(failed)
    return result


class _Pass:
    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._walkers: list[Walker] = []  # those that follow the nodes
        self._returns: list[Function] = []
        self._seen: set[Any] = set()
        self._everyone: tuple[Walker, ...] = ()
        self._has_started = False

    def begin(self, roots: Any, create_graph: bool) -> None:
        try:
            self._begin(roots, create_graph)
        except Exception as error:
            for session in list(sessions.values()):
                session.stop_after(error)

    def end(self, failed: bool) -> None:
        for handle in self._handles:
            handle.remove()
        for go_back in self._returns:
            go_back(failed)

    def _begin(self, roots: Any, create_graph: bool) -> None:
        inside = {walker.session: walker for walker in thread.walkers}
        everyone = [inside.get(s) or s.walker() for s in list(sessions.values()) if not s.stopped]
        for walker in everyone:
            self._admit(walker, is_inside=walker.session in inside)
        self._everyone = thread.walkers
        if not (create_graph or self._walkers):
            return
        starts = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
        marks = {
            node: [_mark_of(walker, node, number) for walker in self._walkers]
            for node in node_labels.nodes_behind(starts, self._seen)
            if (number := private_torch.number_of(node)) != _ACCUMULATES
        }
        if not (create_graph or any(map(any, marks.values()))):
            return
        is_plain = len(self._everyone) == len(self._walkers) == 1 and not create_graph
        for node, own in marks.items():
            hook: Function = partial(self._before_node, own)
            if is_plain and node not in starts and (mark := own[0]) and _only_computes(node, mark):
                hook = shortcuts.node_hook(self._walkers[0], mark, hook)
            self._handles.append(node.register_prehook(hook))
            if create_graph:
                self._handles.append(node.register_hook(self._label_new_nodes))

    def _admit(self, walker: Walker, is_inside: bool) -> None:
        spot, call = walker.spot, walker.call
        self._returns.append(lambda _: walker.passed_backward())
        if not is_inside:
            walker.begin_backward()
            self._returns.append(walker.pause)
            self._walkers.append(walker)
        elif spot is not None and (spot.caller is None or spot.payer.backward):
            # Else the step is not timed, or a module takes a gradient as part of its forward pass.
            if spot.caller is None:
                walker.follow_to("backward")
            self._returns.append(lambda _: walker.go_back(spot, call))
            self._walkers.append(walker)

    def _before_node(self, marks: Sequence[Mark | None], _: Any) -> None:
        """On a GPU this runs in the engine's own thread, where a checkpoint calls modules too."""
        thread.walkers = self._everyone
        if not self._has_started:
            self._has_started = True
            private_torch.after_last_node(self._after_last_node)
        for walker, mark in zip(self._walkers, marks, strict=True):
            walker.follow(mark)

    def _after_last_node(self) -> None:
        for walker in self._walkers:
            walker.follow_to("reduce" if walker.session.waits_for_ranks else "backward")

    def _label_new_nodes(self, gradients: Sequence[Any], _: Any) -> None:
        """For a second derivative."""
        labels = {
            walker.session.journal.channel: (
                Mark(walker.spot, walker.call, walker.device) if walker.spot else None
            )
            for walker in self._everyone
        }
        ends = (each.grad_fn for each in gradients if each is not None)
        node_labels.label(node_labels.nodes_behind(ends, self._seen), labels)


def _only_computes(node: Any, mark: Mark) -> bool:
    """Whether it runs on this thread and, unlike a checkpoint, makes no nodes to be timed."""
    return mark.device is None and not isinstance(node, BackwardCFunction)


def _mark_of(walker: Walker, node: Any, number: int) -> Mark | None:
    if (labels := node_labels.labels_of(node)) is not None:
        return labels.get(walker.session.journal.channel)
    return walker.session.own.trail.mark_of(number)
