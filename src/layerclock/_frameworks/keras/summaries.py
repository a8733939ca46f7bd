"""Write scalars for TensorBoard, without TensorFlow."""

from __future__ import annotations

import importlib
import itertools
import os
import time
from collections.abc import Mapping
from typing import Any

from layerclock._errors import LayerclockError, optional_import
from layerclock._frameworks.protocol import WriteScalars

_numbers = itertools.count()


def open_folder(folder: str) -> WriteScalars:
    optional_import("tensorboard", "log_dir")
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    records = importlib.import_module("tensorboard.summary.writer.record_writer")
    name = f"events.out.tfevents.{int(time.time())}.layerclock.{os.getpid()}.{next(_numbers)}"
    path = os.path.abspath(os.path.join(folder, name))

    def append(**fields: Any) -> None:
        event = events.Event(wall_time=time.time(), **fields)
        with open(path, "ab") as file:
            records.RecordWriter(file).write(event.SerializeToString())

    def write(scalars: Mapping[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        append(step=step, summary={"value": values})

    if "://" in folder:
        raise LayerclockError(f"Without TensorFlow, log_dir={folder!r} must be a local folder.")
    try:
        os.makedirs(folder, exist_ok=True)
        append(file_version="brain.Event:2")
    except OSError as error:
        raise cannot_write(folder) from error
    return write


def cannot_write(folder: str) -> LayerclockError:
    return LayerclockError(f"log_dir={folder!r} cannot be written to. Name a folder that can.")
