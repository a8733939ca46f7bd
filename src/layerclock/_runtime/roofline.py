"""Measure the best that a framework's kernels reach on a device, once, and keep it in the cache."""

from __future__ import annotations

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from layerclock._analysis.machine import Monitor
from layerclock._model.records import Execution
from layerclock._model.work import Bandwidth, Flops, Peak, Roofline

_WORKING_SETS = (2**20, 2**23, 2**26, 2**28)  # bytes
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH = 0.01  # seconds of one product, after which a larger one is no faster
_PATIENCE = 0.06  # seconds for each kernel
_LEAST_RUNS = 3
_BUSY = 0.25  # cores that other processes use

# This process's, if the cache cannot keep them. Each has whether the machine was busy.
_known: dict[tuple[str, str], tuple[float, bool]] = {}


class Trial(NamedTuple):
    amount: float  # the FLOPs, bytes or ops of one run
    run: Callable[[], object]  # returns when the device has finished


class Probe(Protocol):
    """A framework's kernels on one device. It must leave the framework's random state alone."""

    device: str  # as a person knows it
    setup: str  # all else that the figures depend on: release, threads, precision of products

    def products(self, dtype: str, side: int) -> Iterator[Trial]:
        """A square product, and a convolution of about as many FLOPs. None for an unknown type."""

    def stream(self, working_set: int) -> Trial:
        """An elementwise op that reads and writes this many bytes in all, maybe repeatedly."""

    def launches(self, execution: Execution) -> Trial:
        """A chain of ops on one number each, run as such a step runs its ops."""


def cache_folder() -> Path:
    general = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("LAYERCLOCK_CACHE") or Path(general, "layerclock")).absolute()


def roofline_of(
    probe: Probe, dtypes: Sequence[str], execution: Execution, may_measure: bool
) -> Roofline | None:
    """None if it has yet to be measured, and may not be now."""
    wanted: dict[str, Callable[[], float]] = {
        **{f"flops {each}": partial(_peak, probe, each) for each in dtypes},
        **{f"bytes {x}": partial(lambda size: _rate(probe.stream(size)), x) for x in _WORKING_SETS},
        f"ops {execution}": lambda: _rate(probe.launches(execution)),
    }
    machine = f"{probe.device}, {probe.setup}"
    path = cache_folder() / f"roofline-{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json"
    cached = _read(path)
    if missing := [x for x in wanted if x not in cached and (machine, x) not in _known]:
        if not may_measure:
            return None
        (monitor := Monitor()).read()
        measured = {name: wanted[name]() for name in missing}
        for name in (each for each in missing if each.startswith("flops")):
            measured[name] = max(measured[name], wanted[name]())  # a shared host has slow moments
        monitor.read()
        is_busy = (monitor.readings[-1].others or 0) >= _BUSY
        _known.update({(machine, name): (rate, is_busy) for name, rate in measured.items()})
        if not is_busy:  # else it would be too low for good
            _write(path, machine, cached | measured)
    own = {name: _known[machine, name] for name in wanted if name not in cached}
    rates = cached | {name: rate for name, (rate, _) in own.items()}
    peaks = tuple(Peak(x, Flops(round(rate))) for x in dtypes if (rate := rates[f"flops {x}"]))
    # A small working set is never slower. It only seems so, from the cost of launching.
    speeds = [round(rates[f"bytes {size}"]) for size in _WORKING_SETS]
    bandwidths = tuple(Bandwidth(size, max(speeds[i:])) for i, size in enumerate(_WORKING_SETS))
    launch = 1 / rates[f"ops {execution}"]
    was_busy = any(busy for _, busy in own.values())
    return Roofline(probe.device, peaks, bandwidths, launch, was_busy) if peaks else None


def _peak(probe: Probe, dtype: str) -> float:
    """0 for a data type in which the framework has no product."""
    best = 0.0
    for side in _SIDES:
        best = max([best, *map(_rate, probe.products(dtype, side))])
        if not best or 2 * side**3 / best > _LONG_ENOUGH:
            break
    return best


def _rate(trial: Trial) -> float:
    trial.run()  # it may compile, or touch its memory for the first time
    shortest, runs, deadline = math.inf, 0, time.perf_counter() + _PATIENCE
    while (start := time.perf_counter()) < deadline or runs < _LEAST_RUNS:
        trial.run()
        shortest, runs = min(shortest, time.perf_counter() - start), runs + 1
    return trial.amount / shortest


def _read(path: Path) -> dict[str, float]:
    """What is missing or damaged is measured again."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        rates = json.loads(path.read_bytes())["per second"].items()
        return {k: v for k, v in rates if 1 <= v < 1e18 or (v == 0 and k.startswith("flops"))}
    return {}


def _write(path: Path, machine: str, rates: dict[str, float]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"machine": machine, "per second": rates}, indent=1), "utf-8")
        draft.replace(path)
