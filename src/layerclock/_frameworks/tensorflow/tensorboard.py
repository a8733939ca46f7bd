"""Write each epoch's layer and phase times as TensorBoard scalars."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import tensorflow as tf

from layerclock._errors import LayerclockError, log
from layerclock._model.profile import Profile, Timing


class EpochScalars:
    """A value is the mean in milliseconds over the steps that were timed in that epoch."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._written: dict[str, Timing] = {}

    def begin(self) -> None:
        self._written = {}
        try:
            self._writer = tf.summary.create_file_writer(self._folder)
        except tf.errors.OpError as error:
            raise LayerclockError(
                f"log_dir={self._folder!r} cannot be written to. Name a folder that can."
            ) from error

    def write(self, profile_so_far: Callable[[], Profile | None], epoch: int) -> None:
        try:
            profile = profile_so_far()
            if profile is not None and not profile._only_warmup:
                self._write(dict(_timings(profile)), epoch)
        except Exception as error:
            log.warning(
                "layerclock: epoch %d could not be written for TensorBoard: %r", epoch, error
            )

    def _write(self, timings: dict[str, Timing], epoch: int) -> None:
        # `tf.summary.scalar` would need TensorBoard installed here, and would rewrite the names.
        metadata = tf.compat.v1.SummaryMetadata(summary_description="Milliseconds a step")
        metadata.plugin_data.plugin_name = "scalars"
        with self._writer.as_default(), tf.summary.record_if(True), tf.device("CPU"):
            for tag, timing in timings.items():
                earlier = self._written.get(tag)
                if steps := timing.count - (earlier.count if earlier else 0):
                    seconds = timing.total - (earlier.total if earlier else 0.0)
                    tf.summary.write(tag, tf.constant(1e3 * seconds / steps), epoch, metadata)
        self._writer.flush()
        self._written = timings


def _timings(profile: Profile) -> Iterator[tuple[str, Timing]]:
    tagged = {"time/step": profile.step, "time/callbacks": profile.callbacks}
    tagged |= {f"phase/{phase}": timing for phase, timing in profile.phases.items()}
    tagged |= {f"forward/{row.path}": row.forward for row in profile.layers}
    tagged |= {f"backward/{row.path}": row.backward for row in profile.layers}
    return ((f"layerclock_{tag}", timing) for tag, timing in tagged.items() if timing)
