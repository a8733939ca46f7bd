"""Overhead: an untouched step, a control and a timed step take turns in a random order."""

import random
import statistics
from collections.abc import Callable

from gpu_parts.check import Check

CONTENDERS = ("untouched", "control", "layerclock")


def compare(check: Check, title: str, seconds_of: Callable[[str], float], share: float) -> float:
    """`seconds_of(contender)` takes a turn and returns a step's. Return an untouched step's."""
    shuffler = random.Random(0)
    rounds = [
        {each: seconds_of(each) for each in shuffler.sample(CONTENDERS, len(CONTENDERS))}
        for _ in check.rounds(9, share)
    ]
    untouched = statistics.median(each["untouched"] for each in rounds)
    ratios = {
        name: statistics.median(each[name] / each["untouched"] for each in rounds)
        for name in ("layerclock", "control")
    }
    print(
        f"{title}: {untouched * 1e3:.1f} ms a step; layerclock {ratios['layerclock']:.3f}, "
        f"control {ratios['control']:.3f} ({len(rounds)} rounds)"
    )
    check.save(title, {"ratios": ratios, "seconds": rounds})
    return untouched


def add_profiler(check: Check, title: str, profiler: str, ratio: float) -> None:
    """Run a profiler after all turns: its hooks stay in the driver, and slow every later launch."""
    print(f"{title}: {profiler} {ratio:.3f}, with the time to stop it")
    check.save(f"{title}, {profiler}", {"ratio": ratio})
