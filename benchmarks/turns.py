"""Contenders take short turns in a random order, and a figure is the median of their ratios.

The control is a second untouched model: a figure as near to 1 as the control is noise.
"""

import ctypes
import random
import statistics
import time

LEAST_ROUNDS = 5


def keep_freed_memory():
    """Otherwise glibc's page faults favour one of two identical models by up to 30%."""
    mallopt = ctypes.CDLL(None).mallopt
    trim_threshold, top_pad, mmap_max = -1, -2, -4
    mallopt(trim_threshold, 2**31 - 1), mallopt(top_pad, 2**28), mallopt(mmap_max, 0)


def compare(turn, contenders, seconds):
    """Print each one's ratio to "untouched". `turn(contender)` gives the seconds of a step."""
    shuffler, names = random.Random(0), ["untouched", *contenders]
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append({each: turn(each) for each in shuffler.sample(names, len(names))})
    step = statistics.median(r["untouched"] for r in rounds)
    for each in contenders:
        ratio = statistics.median(r[each] / r["untouched"] for r in rounds)
        print(f"  {each:15}{ratio:.3f} of {step * 1e3:.1f} ms, in {len(rounds)} rounds")
