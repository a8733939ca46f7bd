"""What the self-tests of `layerclock doctor` share."""

from __future__ import annotations

from collections.abc import Callable

from layerclock._errors import gist
from layerclock._frameworks.protocol import FAILED
from layerclock._model.profile import Profile


def self_test_line(title: str, find_fault: Callable[[], str | None]) -> tuple[str, str]:
    try:
        fault = find_fault()
    except Exception as error:
        fault = gist(error)
    return "Self-test", f"{FAILED}{title}: {fault}" if fault else f"passed: {title}"


def untimed_layer(profile: Profile, steps: int) -> str | None:
    """A fault, unless both passes of every layer were timed in so many steps."""
    timings = (each for row in profile.layers for each in (row.forward, row.backward))
    if all(each and each.count == steps for each in timings):
        return None
    return f"a layer was not timed in every step. {' '.join(profile.notes)}"
