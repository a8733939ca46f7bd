"""Choose the steps to time."""

from __future__ import annotations

import random

_FIRST_MEASURED = 8  # untimed steps that are measured at once, so that a short run has some


class Sampler:
    """Times one step in each block of `every`, at an offset that varies from block to block.

    The offset depends on the block's number alone. So two models that train in step are timed in
    step, and nobody's random generator is touched.
    """

    def __init__(self, every: int, loop: int = 0) -> None:
        self._every = every
        self.loop = loop  # its number in the `Stopwatch`
        self.restart()

    def restart(self) -> None:
        self._count = 0
        self._chosen = 0  # the count of the next step to time
        self._untimed = 0
        self._owed = False

    def next(self) -> tuple[bool, bool]:
        """Whether the next step is timed, and whether it is measured as a whole."""
        if self._owed:
            self._owed = False
            return True, True
        count, self._count = self._count, self._count + 1
        if count >= self._chosen:
            block = count // self._every + 1
            self._chosen = block * self._every + random.Random(block).randrange(self._every)
            return True, True
        self._untimed += 1  # the first of these compiles the untouched function
        early = self._untimed <= _FIRST_MEASURED
        return False, self._untimed > 1 and (early or count + 1 == self._chosen)

    @property
    def has_left_out_one(self) -> bool:
        return self._untimed == 1

    def skip(self) -> bool:
        """Count the next step if it is neither timed nor measured, as most are."""
        if self._owed or self._untimed < _FIRST_MEASURED or self._count + 1 >= self._chosen:
            return False
        self._count += 1
        return True

    def repeat(self) -> None:
        """The timed step turned out to be warm-up, so the next one takes its place."""
        self._owed = True
