"""Write scalars for TensorBoard with TensorFlow, which needs no other package for that."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from layerclock._frameworks.keras.summaries import cannot_write
from layerclock._frameworks.protocol import WriteScalars


def open_folder(folder: str) -> WriteScalars:
    try:
        writer = tf.summary.create_file_writer(folder)
    except tf.errors.OpError as error:
        raise cannot_write(folder) from error

    def write(scalars: Mapping[str, float], step: int) -> None:
        # `tf.summary.scalar` would need TensorBoard installed here, and would rewrite the names.
        metadata = tf.compat.v1.SummaryMetadata(summary_description="Milliseconds a step")
        metadata.plugin_data.plugin_name = "scalars"
        with writer.as_default(), tf.summary.record_if(True), tf.device("CPU"):
            for tag, value in scalars.items():
                tf.summary.write(tag, tf.constant(value), step, metadata)
        writer.flush()

    return write
