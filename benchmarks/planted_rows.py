"""Compare a model's rows with the matrix products that were planted in its layers."""

import time

import layerclock

LIMIT, SIDE, STEPS = 0.10, 768, 20


def multiply(x, matrix, products):
    for _ in range(products):
        x = x @ matrix
    return x


def worst_error(model, train, truth):
    """A product's length is a stopwatch's time for the steps, over the products in them.

    `train(steps)` runs so many and waits. `truth` has each path's products, forward and backward.
    """
    layerclock.instrument(model)
    train(2)
    layerclock.reset(model)
    start = time.perf_counter()
    train(STEPS)
    products = STEPS * sum(sum(costs) for path, costs in truth.items() if "/" not in path)
    product, profile, errors = (
        (time.perf_counter() - start) / products,
        layerclock.report(model),
        [],
    )
    layerclock.remove(model)
    print("in products          true   layerclock")
    for path, costs in truth.items():
        ours = [each.mean / product for each in (profile[path].forward, profile[path].backward)]
        errors += [abs(measured / true - 1) for measured, true in zip(ours, costs, strict=True)]
        print(f"  {path:12}", *(f"{a:6.1f} {b:5.1f}" for a, b in (costs, ours)))
    print(f"worst error {max(errors):.1%} (limit {LIMIT:.0%})")
    return max(errors)
