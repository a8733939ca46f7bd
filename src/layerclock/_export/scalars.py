"""A profile's main figures as a flat dict, for experiment trackers."""

from __future__ import annotations

import re
from dataclasses import asdict

from layerclock._analysis.costs import samples_per_second
from layerclock._analysis.headroom import Accounts, throughput
from layerclock._model.profile import Profile
from layerclock._model.records import PASSES
from layerclock._model.run import PARTS

_TIMED = (*PASSES, "optimizer")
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
    scalars |= _costs_of(profile)
    names: set[str] = set()
    for number, row in enumerate(profile.layers):
        name = _key_for(row.path)
        names.add(name := f"{name}_{number}" if name in names else name)
        scalars |= {f"{p}/{name}": each.median for p in _TIMED if (each := getattr(row, p))}
        scalars |= {f"efficiency/{name}": row.efficiency} if row.efficiency else {}
    return {f"layerclock/{key}": float(value) for key, value in scalars.items()}


def _costs_of(profile: Profile) -> dict[str, float]:
    """FLOPs that are not all of the step's are left out."""
    if not (costs := profile._costs):
        return {}
    step = Accounts(profile).of_step()
    scalars = {f"memory/{kind}": held for kind, held in asdict(step.memory).items() if held}
    if step.flops and not step.uncounted:
        speed, of_peak = throughput(step, costs.roofline)
        scalars |= {"step/flops": step.flops, "step/flops_per_second": speed}
        scalars |= {"step/share_of_peak": min(of_peak, 1)} if of_peak else {}
    return scalars


def _key_for(path: str) -> str:
    """MLflow refuses other characters, and a key that is not a plain relative path."""
    names = (
        re.sub(r"[^\w.-]|^\.+$", "_", name) or "_" for name in path[-_LONGEST_PATH:].split("/")
    )
    return "/".join(names)
