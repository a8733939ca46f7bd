"""Charge the backward pass of a module that runs in a worker thread to the module that waits."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import node_owners, private_torch
from layerclock._frameworks.torch.node_owners import Frame
from layerclock._frameworks.torch.session import TorchSession
from layerclock._frameworks.torch.tensors import tensors_in
from layerclock._frameworks.torch.tracker import TorchTracker, thread
from layerclock._runtime.registry import guarded


def call(owner: Frame, original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    """Call a module on a thread that is in no step itself."""
    first = private_torch.next_node_number()
    earlier = {each.grad_fn for each in tensors_in((args, kwargs))}
    try:
        thread.in_handed_module = True
        output = original(module, *args, **kwargs)
    finally:
        thread.in_handed_module = False
    _label(output, range(first, private_torch.next_node_number()), earlier, owner)
    return output


@guarded
def _label(output: Any, numbers: range, earlier: set[Any], owner: Frame) -> None:
    ends = (each.grad_fn for each in tensors_in(output))
    nodes = node_owners.nodes_behind(ends, earlier, lambda n: private_torch.number_of(n) in numbers)
    node_owners.label(nodes, owner)


@guarded
def waiting_for(module: Any) -> Frame | None:
    """The thread that has handed `module` out. If several are in its model, that is not known."""
    if thread.in_handed_module or not TorchTracker.busy:
        return None
    callers = {
        tracker: replica.session.tree
        for tracker in list(TorchTracker.busy)
        for replica, position in tracker.positions.items()
        if position.attribution.caller
        if private_torch.is_replica(module) or replica.session.tree.node_of(module)
    }
    if len(callers) != 1:
        return None
    ((tracker, tree),) = callers.items()
    tree.explain(module, "runs in a worker thread, so its time goes to its caller")
    for replica, position in tracker.positions.items():
        session = replica.session
        if isinstance(session, TorchSession) and session.counter and session.counter.recording:
            session.counter.recording.hide(position.attribution.payer, "a worker thread")
    return Frame(tracker.positions, tracker.gpus)
