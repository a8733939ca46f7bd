"""Measure overhead and attribution error, beside TensorFlow's profiler, in about 20 minutes.

Usage: python benchmarks/run.py. Run it on a quiet machine.
"""

import statistics

import attribution
import overhead
from costs import COMPILE

if __name__ == "__main__":
    overhead.main()
    for execution in COMPILE:
        runs = [attribution.worst_errors(execution) for _ in range(3)]
        ours, profiler = map(statistics.median, zip(*runs, strict=True))
        print(f"{execution}, median of three: layerclock {ours:.1%}, profiler {profiler:.1%}")
