"""Divide a function among the replicas that run side by side in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from layerclock._tensorflow.frames import Frame, Kind, Place
from layerclock._tensorflow.weave.dataflow import Node, Waypoint


@dataclass
class Lane:
    """What one chain of markers runs through, in order."""

    replica: int | None  # None for a function that is the same to every replica
    device: str = ""
    items: list[Node | Waypoint] = field(default_factory=list)


def replica_frame(place: Place) -> Frame | None:
    return next((frame for frame in place if frame.kind is Kind.REPLICA), None)


def divide(items: Sequence[Node | Waypoint], context: Place) -> list[Lane]:
    """Work that the replicas share, such as the update of mirrored weights, goes by its device."""
    devices = next((frame.devices for item in items if (frame := replica_frame(item.place))), ())
    if len(devices) < 2 or replica_frame(context):
        return [Lane(None, items=list(items))]
    lanes = [Lane(replica, device) for replica, device in enumerate(devices)]
    by_device = {_short(lane.device): lane for lane in lanes}
    for item in items:
        if frame := replica_frame(item.place):
            lanes[frame.replica].items.append(item)
        elif isinstance(item, Node):
            by_device.get(_short(item.proto.device), lanes[0]).items.append(item)
        else:
            for lane in lanes:
                lane.items.append(item)
    return lanes


def _short(device: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type, spec.device_index
