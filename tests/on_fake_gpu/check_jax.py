"""JAX on two make-believe GPUs, where a matrix product takes 1 ms and all else no time."""

import equinox as eqx
import jax
import numpy as np
import pytest
import script
from jax._src import hardware_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import layerclock

hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for the files in /dev
X = np.ones((32, 32), "float32")


class Product(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jax.numpy.tanh(x @ self.weight)


class Branches(eqx.Module):
    """XLA merges the two products that read `x`."""

    left: Product
    right: Product
    head: Product

    def __call__(self, x):
        return self.head(self.left(x) * self.right(x))


def branches():
    return Branches(*(Product(jax.device_put(X)) for _ in range(3)))


def finished(model):
    script.finish()
    profile = layerclock.report(model)
    layerclock.remove(model)
    return profile


def milliseconds(profile):
    return {row.path: round(row.forward.median * 1e3, 3) for row in profile}


def test_the_gpu_benchmark_passes(problems_in_part, monkeypatch):
    from gpu_parts.jax_planted import Multiplier

    wait = Multiplier.wait  # the stand-in calls JAX back at once, so let the time pass too
    monkeypatch.setattr(Multiplier, "wait", lambda each: (wait(each), script.finish()))
    assert problems_in_part("jax_planted") == []


@pytest.mark.parametrize(("fused", "each"), [(None, 1), (True, 0.5)])
def test_merged_products_are_kept_apart_or_split(fused, each):
    model, predict = layerclock.instrument(branches(), fused=fused), jax.jit(lambda m, x: m(x))
    for _ in range(3):
        predict(model, X)
    profile = finished(model)
    assert (profile.device, profile.clock, profile.fused) == ("GPU:0", "cuda_events", bool(fused))
    assert milliseconds(profile) == {"left": each, "right": each, "head": 1}


def test_blocks_regions_and_every_are_timed_on_the_stream():
    model = layerclock.instrument(branches(), every=2, fused=False)
    predict, square = jax.jit(lambda m, x: m(x)), jax.jit(lambda x: x @ x)
    for _ in range(12):
        with layerclock.step():
            with layerclock.region("augment"):
                x = square(square(X))
            predict(model, square(x))
    profile = finished(model)
    assert milliseconds(profile) == {"augment": 2, "left": 1, "right": 1, "head": 1}
    # In an untimed step, the two products are merged into one.
    assert (profile.step.median, profile.overhead) == pytest.approx((6e-3, 6 / 5), rel=1e-3)


def test_each_gpu_of_a_sharded_step_is_a_replica():
    model, predict = layerclock.instrument(Product(X)), jax.jit(lambda m, x: m(x))
    x = jax.device_put(X, NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data")))
    for _ in range(4):
        with layerclock.step():
            predict(model, x)
    replicas = finished(model).replicas
    assert sorted(each.device for each in replicas) == ["GPU:0", "GPU:1"]
    assert [each.phases.forward.median for each in replicas] == pytest.approx([1e-3] * 2, rel=1e-3)
