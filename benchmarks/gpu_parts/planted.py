"""Planted costs: stretches that are nothing but a known number of one large matrix product.

The length of a product comes from a stopwatch that knows nothing of CUDA events.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol
from unittest import mock

import numpy as np
from planted_rows import multiply as multiply

import layerclock
from gpu_parts.check import Check
from layerclock._analysis.collector import collector

LIMIT = 0.02
MOST_ADDED_WAIT = 0.15  # one synchronisation in any step but the first would add a third
SIDE = 4096  # of the matrix, so that a product takes milliseconds on a fast GPU
PRODUCTS = {"a": (8, 24), "b": (32, 8), "c": (16, 16)}  # of each layer, forward and backward


class Multiplier(Protocol):
    def multiply(self, products: int) -> None:
        """Queue that many, with no markers."""

    def step(self) -> None:
        """Queue the marked ones."""

    def wait(self) -> None:
        """Until all that is queued has run."""


def operands(check: Check) -> tuple[Any, Any]:
    """A batch, and a matrix with which it neither overflows nor fades."""
    side = 128 if check.rehearse else SIDE
    x, matrix = np.random.default_rng(0).normal(size=(2, side, side)).astype("float32")
    return x, matrix * np.float32(side**-0.5)


def product_seconds(check: Check, multiplier: Multiplier, share: float) -> float:
    """Run steps and the stopwatch by turns, since a GPU's speed follows its temperature."""

    def stopwatch(products: int) -> float:
        multiplier.wait()
        start = time.perf_counter()
        multiplier.multiply(products)
        multiplier.wait()
        return time.perf_counter() - start

    def turn() -> float:
        short, long = stopwatch(16), stopwatch(116)
        multiplier.step()
        return (long - short) / 100

    turn()  # warm-up
    return statistics.median(turn() for _ in check.rounds(12, share))


def judge(check: Check, title: str, figures: dict[str, tuple[int, float]]) -> None:
    """Each figure is the true number of products, and the measured one."""
    print(f"{title + ', in products':34} true  measured    error")
    for name, (true, measured) in figures.items():
        print(f"  {name:32}{true:5}{measured:10.2f}{measured / true - 1:+9.2%}")
    worst = max(abs(measured / true - 1) for true, measured in figures.values())
    verdict = f"worst error {worst:.2%} (limit {LIMIT:.0%})"
    print(f"  {verdict}")
    saved = {"true_and_measured_products": figures, "worst_error": worst}
    check.save(title, saved, verdict if worst > LIMIT and not check.rehearse else None)


def check_rows(
    check: Check, title: str, model: Any, multiplier: Multiplier, truth: Any, share: float
) -> None:
    product = product_seconds(check, multiplier, share)
    profile = layerclock.report(model)
    figures = {
        f"{path} {name}": (true, getattr(profile[path], name).median / product)
        for path, counts in truth.items()
        for name, true in zip(("forward", "backward"), counts, strict=True)
    }
    judge(check, title, figures)
    check_profile(check, title, profile)


def check_profile(check: Check, title: str, profile: layerclock.Profile) -> None:
    figures = {"clock": profile.clock, "dropped": profile.dropped, "notes": profile.notes}
    is_whole = profile.dropped == 0 and (check.rehearse or profile.clock == "cuda_events")
    check.save(f"{title}, profile", figures, None if is_whole else str(figures))


def host_share(multiplier: Multiplier, after_step: Callable[[], None] = lambda: None) -> float:
    """How much of three long steps the host spends in them, rather than running ahead.

    The recorder is emptied after each, so that a wait there would show too.
    """
    shares = []
    with mock.patch.object(collector, "read_every", 1):
        for _ in range(3):
            multiplier.wait()
            start = time.perf_counter()
            for _ in range(3):
                multiplier.step()
                after_step()
            queued = time.perf_counter()
            multiplier.wait()
            shares.append((queued - start) / (time.perf_counter() - start))
    return min(shares)


def check_waiting(check: Check, title: str, multiplier: Multiplier, untouched: float) -> None:
    """`untouched` is the `host_share` from before `instrument`."""
    shares = {
        "untouched": untouched,
        "instrumented": host_share(multiplier),
        "with a wait planted": host_share(multiplier, multiplier.wait),
    }
    if shares["with a wait planted"] - untouched < 0.5:
        verdict, problem = "cannot tell, as the untouched steps wait too", not check.rehearse
    else:
        waits = shares["instrumented"] - untouched > MOST_ADDED_WAIT
        verdict = "synchronisation was added" if waits else "no synchronisation was added"
        problem = waits and not check.rehearse  # whose steps are as short as their dispatch
    print("  the host's part of a step:", ", ".join(f"{k} {v:.1%}" for k, v in shares.items()))
    print(f"  {verdict}")
    check.save(f"{title}, waiting", shares | {"verdict": verdict}, verdict if problem else None)
