"""What `costs=True` reads from a jaxpr, and whose weights each op of the optimizer updates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax_models import TRAININGS, X

import layerclock
from layerclock._frameworks.jax import accounting, counting
from layerclock._frameworks.jax.dataflow import Dataflow

PRODUCT, WEIGHT = 2 * 8 * 4 * 4, 4 * 4 * 4


def flops(function, *shapes):
    """Of the forward pass, and of the gradients of all operands."""
    operands = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]

    def total(function):
        ops = Dataflow(jax.make_jaxpr(function)(*operands), lambda _: False).ops
        return sum(op.flops * op.place.repeats for op in ops)

    gradients = jax.grad(lambda *x: function(*x).sum(), range(len(shapes)))
    return total(function), total(gradients) - total(function)


def conv(strides=1, padding="SAME", groups=1, dilation=1):
    return lambda x, kernel: jax.lax.conv_general_dilated(
        x, kernel, (strides,) * 2, padding, None, (dilation,) * 2, ("NHWC", "HWIO", "NHWC"), groups
    )


def transposed(x, kernel):
    return jax.lax.conv_transpose(x, kernel, (2, 2), "SAME")


def recurrent(x, weight):
    return jax.lax.scan(lambda h, x: (jnp.tanh(x + h @ weight),) * 2, x[0], x)[1]


IMAGE, KERNEL = (2, 12, 12, 8), (3, 3, 8, 16)
TEXTBOOK = {  # multiply-adds
    "same": (conv(), [IMAGE, KERNEL], 2 * 144 * 9 * 8 * 16),
    "valid": (conv(padding="VALID"), [IMAGE, KERNEL], 2 * 100 * 9 * 8 * 16),
    "strided": (conv(strides=2), [IMAGE, KERNEL], 2 * 36 * 9 * 8 * 16),
    "patches": (conv(strides=4), [IMAGE, (4, 4, 8, 16)], 2 * 9 * 16 * 8 * 16),
    "dilated": (conv(dilation=2), [IMAGE, KERNEL], 2 * 144 * 9 * 8 * 16),
    "grouped": (conv(groups=4), [IMAGE, (3, 3, 2, 16)], 2 * 144 * 9 * 2 * 16),
    "depthwise": (conv(groups=8), [(2, 4, 4, 8), (7, 7, 1, 8)], 2 * 16 * 49 * 8),
    "transposed": (transposed, [IMAGE, KERNEL], 2 * 144 * 9 * 8 * 16),
    "attention": (jax.nn.dot_product_attention, [(2, 10, 3, 8)] * 3, 2 * 2 * 3 * 10 * 10 * 8),
    "recurrent": (recurrent, [(5, 2, 4), (4, 4)], 5 * 2 * 4 * 4),
}


@pytest.mark.parametrize("case", TEXTBOOK)
def test_flops_are_the_textbooks(case):
    function, shapes, products = TEXTBOOK[case]
    assert flops(function, *shapes) == (2 * products, 4 * products)


@pytest.mark.parametrize("library", TRAININGS)
def test_each_update_is_its_layers_and_adam_has_two_moments(library, monkeypatch):
    monkeypatch.setattr(accounting, "_LEAST_BYTES", 0)
    monkeypatch.setattr(accounting, "_LEAST_SHARE", 0)
    untouched, training = TRAININGS[library](), TRAININGS[library]()
    for _ in range(3):
        untouched.step()
    layerclock.instrument(training.model, costs=True)
    for _ in range(3):
        training.step()
    for ours, theirs in zip(training.arrays(), untouched.arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    profile = layerclock.report(training.model)
    holders = [row for row in profile if row._memory.weights]
    assert len(holders) >= 5
    for row in holders:
        assert (row._memory.gradients, row._memory.optimizer) == (
            row.param_bytes,
            2 * row.param_bytes,
        )
        assert row._optimizer_self.samples  # an estimate has none
    assert all(row.forward_flops is not None for row in profile if row.forward)


class Layer(eqx.Module):
    weight: jax.Array
    function: object = eqx.field(static=True)

    def __init__(self, function=jnp.matmul):
        self.weight, self.function = jnp.eye(4), function

    def __call__(self, x):
        return jnp.tanh(self.function(x, self.weight))


class Pair(eqx.Module):
    first: Layer
    second: Layer

    def __call__(self, x):
        return self.second(self.first(x))


def gradient(model, x=X):
    return jax.grad(lambda model: model(x).sum())(model)


def counted(model, step=gradient):
    layerclock.instrument(model, costs=True)
    jitted = jax.jit(step)
    for _ in range(3):
        jitted(model)
    return layerclock.report(model)


def until_large(x, weight):
    return jax.lax.while_loop(lambda x: abs(x).sum() < 99, lambda x: 2 * x @ weight, x)


@pytest.mark.parametrize(
    ("function", "op"),
    [(lambda x, w: jnp.fft.fft(x @ w).real, "fft"), (until_large, "dot_general in a while_loop")],
)
def test_a_layer_that_cannot_be_counted_says_so(function, op):
    profile = counted(Pair(Layer(), Layer(function)), lambda model: model(X))
    assert profile["first"].forward_flops == PRODUCT
    assert (profile["second"].forward_flops, profile["second"].efficiency) == (None, None)
    assert op in profile["second"].note


def test_a_scan_over_batches_adds_work_and_holds_one_batch():
    def accumulate(model):
        return jax.lax.map(lambda x: gradient(model, x), jnp.stack([X, 2 * X, 3 * X]))

    once = counted(Pair(Layer(), Layer()))["second"]
    layerclock.remove(Pair(Layer(), Layer()))
    row = counted(Pair(Layer(), Layer()), accumulate)["second"]
    assert (row.forward_flops, row.backward_flops) == (3 * PRODUCT, 6 * PRODUCT)
    assert row.saved_bytes == once.saved_bytes


class Stack(linen.Module):
    block: type

    @linen.compact
    def __call__(self, x):
        scan = linen.scan(
            self.block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return scan(name="blocks")(x)[0]


class Mlp(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4, use_bias=False)(jnp.tanh(linen.Dense(16, use_bias=False)(x))), None


def test_a_checkpoint_trades_saved_arrays_for_flops():
    rows = []
    for model in (Stack(Mlp), Stack(linen.remat(Mlp))):
        params = layerclock.instrument(model, costs=True).init(jax.random.key(0), X)
        step = jax.jit(jax.value_and_grad(lambda p, model=model: model.apply(p, X).sum()))
        for _ in range(3):
            step(params)
        rows.append(layerclock.report(model)["blocks"])
        layerclock.remove(model)
    plain, checkpointed = rows
    assert plain.forward_flops == checkpointed.forward_flops == 3 * 8 * PRODUCT
    assert checkpointed.backward_flops - plain.backward_flops == 3 * 4 * PRODUCT
    assert plain.param_bytes == 3 * 8 * WEIGHT
    assert checkpointed.saved_bytes == 3 * X.nbytes < plain.saved_bytes / 4


def test_a_frozen_layer_has_no_gradient_or_state():
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)))
    trained = nnx.All(nnx.Param, nnx.PathContains(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=trained)
    layerclock.instrument(model, costs=True)

    @nnx.jit
    def step(model, optimizer):
        grad = nnx.grad(lambda model: (model(X) ** 2).sum(), argnums=nnx.DiffState(0, trained))
        optimizer.update(model, grad(model))

    for _ in range(3):
        step(model, optimizer)
    profile, size = layerclock.report(model), WEIGHT + 16
    first, frozen = profile["layers/0"], profile["layers/1"]
    assert (first._memory.gradients, first._memory.optimizer) == (size, size)
    assert (frozen.param_bytes, frozen._memory.gradients, frozen._memory.optimizer) == (size, 0, 0)
    assert (frozen.optimizer, frozen.backward_flops) == (None, PRODUCT)


def test_an_update_in_a_function_of_its_own_shows_its_state_within_a_step():
    model, optimizer = Pair(Layer(), Layer()), optax.adam(0.1)
    assert counted(model).notes == ()
    state, differentiate, update = (
        optimizer.init(model),
        jax.jit(gradient),
        jax.jit(optimizer.update),
    )
    update(differentiate(model), state)
    assert "lacks its state" in layerclock.report(model).notes[0]
    for _ in range(3):
        with layerclock.step():
            _, state = update(differentiate(model), state)
    profile = layerclock.report(model)
    assert [row._memory.optimizer for row in profile] == [2 * WEIGHT] * 2
    assert (profile["second"].backward_flops, profile.notes) == (2 * PRODUCT, ())


def test_a_fault_in_counting_costs_no_timing(monkeypatch, complaints):
    monkeypatch.setattr(counting, "count", lambda *_: 1 / 0)
    profile = counted(Pair(Layer(), Layer()))
    assert (bool(profile["first"].backward), profile["first"].forward_flops) == (True, None)
    assert "could not be counted" in complaints.pop()


@pytest.mark.parametrize(
    "wait", [float, jax.block_until_ready, lambda x: jax.block_until_ready([x, x])]
)
def test_running_out_of_memory_names_the_largest_holders(wait):
    def huge(x, weight):
        return jnp.sort(x[0, 0] + jax.lax.iota("float32", 2**47).reshape(-1, 2**20))[5, 5] * weight

    model = layerclock.instrument(Pair(Layer(), Layer(huge)), costs=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory") as caught:
        wait(jax.jit(lambda model: model(X).sum())(model))
    assert "layerclock" not in str(caught.value)
    assert "second: 64 B weights" in "".join(caught.value.__notes__)
