"""Write each epoch's layer and phase times as TensorBoard scalars."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from layerclock._errors import log
from layerclock._frameworks.protocol import WriteScalars
from layerclock._model.profile import Profile, Timing


class EpochScalars:
    """A value is the mean in milliseconds over the steps that were timed in that epoch."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._written: dict[str, Timing] = {}

    def begin(self, open_summaries: Callable[[str], WriteScalars]) -> None:
        self._written, self._write_scalars = {}, open_summaries(self._folder)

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
        means = {}
        for tag, timing in timings.items():
            earlier = self._written.get(tag)
            if steps := timing.count - (earlier.count if earlier else 0):
                means[tag] = 1e3 * (timing.total - (earlier.total if earlier else 0.0)) / steps
        self._write_scalars(means, epoch)
        self._written = timings


def _timings(profile: Profile) -> Iterator[tuple[str, Timing]]:
    tagged = {"time/step": profile.step, "time/callbacks": profile.callbacks}
    tagged |= {f"phase/{phase}": timing for phase, timing in profile.phases.items()}
    tagged |= {f"forward/{row.path}": row.forward for row in profile.layers}
    tagged |= {f"backward/{row.path}": row.backward for row in profile.layers}
    return ((f"layerclock_{tag}", timing) for tag, timing in tagged.items() if timing)
