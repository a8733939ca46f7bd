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
from layerclock._frameworks.patching import Function, patch
from layerclock._frameworks.torch import node_owners, private_torch
from layerclock._frameworks.torch.node_owners import Owner
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime import positions, sampling
from layerclock._runtime.positions import Positions
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

_BACKWARD, _REDUCE = Scope(Kind.PHASE, phase="backward"), Scope(Kind.PHASE, phase="reduce")


def install(undo: ExitStack) -> None:
    patch(undo, *private_torch.BACKWARD_PASS, _run_backward)


def _run_backward(original: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    if private_torch.compiler_is_watching():
        return original(roots, *args, **kwargs)
    create_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    with _Pass() as backward_pass:
        backward_pass.begin(roots, create_graph)
        return original(roots, *args, **kwargs)


class _Pass:
    def __init__(self) -> None:
        self._tracker = thread.tracker
        self._outer, self._is_nested = self._tracker.positions, self._tracker.in_backward
        self._start: Positions = {}
        self._handles: list[Any] = []
        self._seen: set[Any] = set()
        self._open_scopes = len(self._tracker.open_scopes)
        self._has_started = self._has_ended = False

    def __enter__(self) -> _Pass:
        return self

    @guarded
    def begin(self, roots: Any, create_graph: bool) -> None:
        tracker = self._tracker
        timed = [each for each in list(sessions.values()) if each not in tracker.untimed]
        self._start, tracker.in_backward = positions.enter(self._outer, _BACKWARD, timed), True
        tracker.move_to(self._start)
        if not create_graph and all(each.attribution.sealed for each in self._start.values()):
            return
        starts = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
        owner_of = thread.node_owners.owner_of
        owners = {
            node: owner
            for node in node_owners.nodes_behind(starts, self._seen)
            if (owner := owner_of(node))
        }
        distinct = {id(owner): owner for owner in owners.values()}
        for session in timed if id(node_owners.FORGOTTEN) in distinct else ():
            session.complain(
                "A backward pass reached further back than the calls that layerclock remembers. "
                "Its oldest part is counted outside layers."
            )
        if not (create_graph or any(forward for forward, _ in distinct.values())):
            return
        hooks = {key: self._hook_for(owner) for key, owner in distinct.items()}
        self._handles += [node.register_prehook(hooks[id(owner)]) for node, owner in owners.items()]
        if create_graph:
            self._handles += [node.register_hook(self._label_new_nodes) for node in owners]

    @_core.repeat_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._has_ended = True
        for handle in self._handles:
            handle.remove()
        self._tracker.in_backward = self._is_nested
        del self._tracker.open_scopes[self._open_scopes :]  # of an optimizer that raised
        self._tracker.move_to(self._outer, None, failed=kind is not None)
        thread.node_owners.forget_oldest_if_many()
        sampling.passed_backward(self._tracker)
        self._tracker.collect_if_between_steps()

    def _hook_for(self, owner: Owner) -> Function:
        forward, gpus = owner
        mirror = {each: start.mirror_of(forward.get(each)) for each, start in self._start.items()}
        return partial(self._before_node, mirror, gpus)

    @guarded
    def _before_node(self, mirror: Positions, gpus: dict[Any, int], _: Any) -> None:
        """On a GPU this runs in the engine's own thread, where a checkpoint calls modules too."""
        if self._has_ended:  # Ctrl-C has kept this hook from being removed
            return
        tracker = thread.tracker = self._tracker
        if not self._has_started:
            self._has_started = True
            private_torch.after_last_node(self._after_last_node)
        if gpus:  # the marker closes the work before it, so it stays on that work's GPU
            tracker.gpus = gpus | tracker.gpus
        if tracker.positions is not mirror:
            tracker.move_to(mirror)
        if gpus:
            tracker.gpus = tracker.gpus | gpus

    @guarded
    def _after_last_node(self) -> None:
        """`DistributedDataParallel` now waits for the other ranks."""
        waiting = [s for s in list(sessions.values()) if s.waits_for_ranks and not self._is_nested]
        self._tracker.move_to(
            {
                each: start.enter(_REDUCE) if start.in_step and each.session in waiting else start
                for each, start in self._start.items()
            }
        )

    @guarded
    def _label_new_nodes(self, gradients: Sequence[Any], _: Any) -> None:
        """For a second derivative."""
        ends = (each.grad_fn for each in gradients if each is not None)
        owner = self._tracker.positions, self._tracker.gpus
        node_owners.label(node_owners.nodes_behind(ends, self._seen), owner)
