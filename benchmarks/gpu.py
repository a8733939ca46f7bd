"""Check the timing on a real GPU, with whatever is installed beside it.

Usage: python benchmarks/gpu.py [--rehearse]

With TensorFlow, it trains a model with an installed layerclock. Without, it builds the recorder
and the XLA handlers alone, and drives them through JAX's FFI and on a PyTorch stream. --rehearse
runs the same code, small, on the CPU, to see that it works: its errors mean nothing.

Each timed stretch is a known number of one large matrix product, whose length comes from a
stopwatch that knows nothing of CUDA events.
"""

import statistics
import sys
import time
from importlib.util import find_spec

LIMIT = 0.02
ROUNDS = 15
MARKERS = 500


def check(path):
    """`path` has a `name`, the products in each stretch as `counts`, and these functions.

    `multiply(n, wait)` queues n products with no markers, `measure()` runs the stretches and
    returns their seconds, and `stream()` is the recorder's number for the stream.
    """
    total, rounds = sum(path.counts.values()), []
    for _ in range(3 + ROUNDS):  # by turns, since a GPU's speed follows its temperature
        short, long = (_stopwatch(path.multiply, n) for n in (total, 2 * total))
        rounds.append([seconds / ((long - short) / total) for seconds in path.measure()])

    print(f"{path.name}:")
    errors = []
    for (name, count), *products in zip(path.counts.items(), *rounds[-ROUNDS:], strict=True):
        errors.append(abs(statistics.median(products) / count - 1))
        print(f"  {name:12} {statistics.median(products):7.2f} products, true {count:3}")
    print(f"  worst error {max(errors):.2%} (limit {LIMIT:.0%})")
    _print_marker_cost(path, total)
    return max(errors) <= LIMIT


def _stopwatch(multiply, products):
    start = time.perf_counter()
    multiply(products, wait=True)
    return time.perf_counter() - start


def _print_marker_cost(path, products):
    """Behind enough work that all the markers are queued before the first one runs."""
    from layerclock import _core

    stream = path.stream()
    for _ in range(2):  # the first turn fills the pool
        path.multiply(products, wait=False)
        start = _core.position()
        for _ in range(MARKERS):
            _core.write([0, 0, 0], 1, stream)
        path.multiply(products, wait=True)
        records = _core.harvest(start)[0]
    host, device = (
        (records[clock][-1] - records[clock][0]) / (MARKERS - 1) / 1e3
        for clock in ("time", "device_time")
    )
    print(
        f"  a marker takes {host:.2f} µs on the host, from Python, and {device:.2f} µs on the GPU"
    )


def main():
    if set(sys.argv[1:]) - {"--rehearse"}:
        sys.exit(__doc__)
    rehearse = "--rehearse" in sys.argv
    if find_spec("tensorflow"):
        from gpu_tensorflow import paths
    else:
        from gpu_other import paths
    results = [check(path) for path in paths(rehearse, side=256 if rehearse else 4096)]
    if not results:
        sys.exit("Found no CUDA GPU that TensorFlow, JAX or PyTorch can use. Try --rehearse.")
    sys.exit(0 if rehearse or all(results) else "Some figures are off by more than the limit.")


if __name__ == "__main__":
    main()
