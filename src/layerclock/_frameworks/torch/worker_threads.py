"""Charge the backward pass of a module that runs in a worker thread to the module that waits."""

from __future__ import annotations

import threading
from typing import Any

from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import node_labels, private_torch
from layerclock._frameworks.torch.trail import Mark
from layerclock._frameworks.torch.walker import Session, sessions, tensors_in


class _Worker(threading.local):
    in_module = False


_worker = _Worker()


def call(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    """Call a module on a thread that is in no step itself."""
    labels = None if _worker.in_module else _labels_for(module)
    if not labels:
        return original(module, *args, **kwargs)
    first = private_torch.next_node_number()
    earlier = {each.grad_fn for each in tensors_in((args, kwargs))}
    try:
        _worker.in_module = True
        output = original(module, *args, **kwargs)
    finally:
        _worker.in_module = False
    try:
        own = range(first, private_torch.next_node_number())
        ends = (each.grad_fn for each in tensors_in(output))
        nodes = node_labels.nodes_behind(ends, earlier, lambda n: private_torch.number_of(n) in own)
        node_labels.label(nodes, labels)
    except Exception as error:
        for session in list(sessions.values()):
            session.stop_after(error)
    return output


def _labels_for(module: Any) -> node_labels.Labels:
    return {
        session.journal.channel: mark
        for session in list(sessions.values())
        if session.in_step and (mark := _waiting_for(module, session))
    }


def _waiting_for(module: Any, session: Session) -> Mark | None:
    """Where the model is that has handed `module` out. With several callers, that is not known."""
    if not (private_torch.is_replica(module) or session.tree.path_of(module)):
        return None
    marks = [
        Mark(spot, each.call, each.device)
        for each in list(session.in_step)
        if (spot := each.spot) and spot.caller
    ]
    if len(marks) != 1:
        return None
    session.tree.explain(module, "runs in a worker thread, so its time goes to its caller")
    return marks[0]
