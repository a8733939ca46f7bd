"""A profile's main figures as a flat dict, for experiment trackers."""

from __future__ import annotations

import re

from layerclock._analysis.costs import samples_per_second
from layerclock._model.profile import Profile
from layerclock._model.records import PASSES
from layerclock._model.run import PARTS

_LONGEST_PATH = 200  # MLflow takes keys of up to 250 characters


def scalars_of(profile: Profile) -> dict[str, float]:
    step = profile.step
    scalars = {"step/median": step.median, "step/mean": step.mean, "step/p95": step.p95}
    scalars["step/count"] = step.count
    if run := profile._run:
        scalars["run/seconds"] = run.seconds
        scalars["run/steps_per_second"] = run.steps / (run.seconds or 1)
        if samples := samples_per_second(profile):
            scalars["run/samples_per_second"] = samples
        scalars |= {f"run/{part}": run.spent(part).seconds for part in PARTS}
    scalars |= {f"phase/{name}": each.median for name, each in profile.phases.items() if each}
    names: set[str] = set()
    for number, row in enumerate(profile.layers):
        name = _key_for(row.path)
        names.add(name := f"{name}_{number}" if name in names else name)
        scalars |= {f"{p}/{name}": each.median for p in PASSES if (each := getattr(row, p))}
    return {f"layerclock/{key}": float(value) for key, value in scalars.items()}


def _key_for(path: str) -> str:
    """MLflow refuses other characters, and a key that is not a plain relative path."""
    names = (
        re.sub(r"[^\w.-]|^\.+$", "_", name) or "_" for name in path[-_LONGEST_PATH:].split("/")
    )
    return "/".join(names)
