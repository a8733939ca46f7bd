"""Divide a function among the replicas that run side by side in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from layerclock._frameworks.tensorflow.markers.dataflow import Boundary, Node
from layerclock._runtime.scopes import Kind, Scope, Stack


@dataclass
class ReplicaOps:
    """What one chain of markers runs through, in order."""

    replica: int | None  # None for a function that is the same to every replica
    device: str = ""
    items: list[Node | Boundary] = field(default_factory=list)


def replica_scope(stack: Stack) -> Scope | None:
    return next((scope for scope in stack if scope.kind is Kind.REPLICA), None)


def divide(items: Sequence[Node | Boundary], context: Stack) -> list[ReplicaOps]:
    """Work that the replicas share, such as the update of mirrored weights, goes by its device."""
    devices = next((scope.devices for item in items if (scope := replica_scope(item.stack))), ())
    if len(devices) < 2 or replica_scope(context):
        return [ReplicaOps(None, items=list(items))]
    replicas = [ReplicaOps(replica, device) for replica, device in enumerate(devices)]
    by_device = {_short(replica_ops.device): replica_ops for replica_ops in replicas}
    for item in items:
        if scope := replica_scope(item.stack):
            replicas[scope.replica].items.append(item)
        elif isinstance(item, Node):
            by_device.get(_short(item.proto.device), replicas[0]).items.append(item)
        else:
            for replica_ops in replicas:
                replica_ops.items.append(item)
    return replicas


def _short(device: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type, spec.device_index
