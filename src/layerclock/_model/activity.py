"""What a model's program is doing outside its timed steps.

A record of `Signal.ACTIVITY` has the tag `number + SKIPPED * steps`: the number of an `Activity`,
and how many untimed steps begin with it. It states all of the activity, so a record that is lost
misleads only until the next.
"""

from __future__ import annotations

from itertools import product
from typing import Literal, NamedTuple, TypeAlias, get_args

from layerclock._model.records import MODES, Mode

# The last three are steps that `every` leaves out. The first of those may have to be compiled, and
# one with no gradients may be the validation of the user's own loop.
Task: TypeAlias = Literal["between", "callbacks", "untimed", "first_untimed", "untimed_inference"]
InFitAs: TypeAlias = Literal["validation", "callbacks"]


class Activity(NamedTuple):
    loop: Mode | None  # of a trainer's `fit`, `evaluate` or `predict`
    in_fit_as: InFitAs | None  # if that loop runs within `fit`
    task: Task


ACTIVITIES = tuple(
    map(Activity._make, product((None, *MODES), (None, *get_args(InFitAs)), get_args(Task)))
)
NUMBERS = {activity: number for number, activity in enumerate(ACTIVITIES)}
IDLE = 0
SKIPPED = len(ACTIVITIES)
