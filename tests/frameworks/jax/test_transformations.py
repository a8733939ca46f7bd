"""Under each of JAX's transformations, an op runs while its own layer and pass are charged."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax_models import Spy, X, counts

import layerclock

SPY = []


@pytest.fixture(autouse=True)
def spy():
    SPY[:] = [Spy()]
    return SPY[0]


def work(x, weight, tag):
    return jnp.tanh(SPY[0](x @ weight, tag))


class Block(eqx.Module):
    weight: jax.Array
    tag: jax.Array

    def __init__(self, tag):
        self.weight, self.tag = jnp.eye(4) * (1 + tag), jnp.asarray(tag, "float32")

    def __call__(self, x):
        return work(x, self.weight, self.tag)


class Blocks(eqx.Module):
    blocks: list
    run: object = eqx.field(static=True)

    def __call__(self, x):
        for block in reversed(self.blocks):
            x = self.run(block, x)
        return x


def call(block, x):
    return block(x)


def halved(block, x):
    return jax.tree.map(lambda each: each * 1.0, block)(x)


with_own_gradient = jax.custom_vjp(call)
with_own_gradient.defvjp(lambda *args: jax.vjp(call, *args), lambda pullback, g: pullback(g))

RUNS = {
    "plain": call,
    "jit": jax.jit(call),
    "checkpoint": jax.checkpoint(call),
    "checkpoint in jit": jax.jit(jax.checkpoint(call)),
    "vmap": jax.vmap(call, (None, 0)),
    "custom_vjp": with_own_gradient,
    "cond": lambda block, x: jax.lax.cond(x.sum() < 1e9, call, lambda _, x: x, block, x),
}


def train(model):
    step = jax.jit(jax.value_and_grad(lambda model, x: model(x).sum(), (0, 1)))
    for _ in range(2):
        SPY[0].seen.clear()
        jax.block_until_ready(step(model, X))


def charged(tags_and_paths, recomputed=False):
    passes = [("op", "forward"), ("gradient", "backward"), *[("op", "backward")] * recomputed]
    return {(side, tag, phase, path) for tag, path in tags_and_paths for side, phase in passes}


@pytest.mark.parametrize("name", RUNS)
def test_blocks_that_share_a_trace_keep_their_own_rows(spy, name):
    model = layerclock.instrument(Blocks([Block(tag) for tag in range(3)], RUNS[name]))
    train(model)
    rows = [(tag, f"blocks/{tag}") for tag in range(3)]
    assert set(spy.seen) == charged(rows, recomputed="checkpoint" in name)
    expected = [(path, (1, True, True)) for _, path in reversed(rows)]
    assert list(counts(model).items())[1:] == expected


def test_a_list_of_blocks_under_one_checkpoint_keeps_its_rows(spy):
    class Whole(eqx.Module):
        blocks: list

        def __call__(self, x):
            return jax.checkpoint(lambda blocks, x: blocks[0](blocks[1](x)))(self.blocks, x)

    train(layerclock.instrument(Whole([Block(0), Block(1)])))
    assert set(spy.seen) == charged([(0, "blocks/0"), (1, "blocks/1")], recomputed=True)


def test_a_copy_that_could_be_any_block_is_its_callers_work(spy):
    model = layerclock.instrument(Blocks([Block(0), Block(1)], halved))
    train(model)
    assert set(spy.seen) == charged([(0, ""), (1, "")])
    assert "cannot be told" in layerclock.report(model)["blocks/0"].note


def test_a_copy_that_can_be_only_one_block_is_that(spy):
    train(layerclock.instrument(Blocks([Block(0)], halved)))
    assert set(spy.seen) == charged([(0, "blocks/0")])


class ScannedEquinox(eqx.Module):
    stack: Block
    head: Block

    def __call__(self, x):
        return self.head(jax.lax.scan(lambda x, block: (block(x), None), x, self.stack)[0])


class NnxBlock(nnx.Module):
    def __init__(self, tag):
        self.weight, self.tag = nnx.Param(jnp.eye(4) + tag), nnx.Param(jnp.asarray(tag, "float32"))

    def __call__(self, x):
        return work(x, self.weight[...], self.tag[...])


class ScannedNnx(nnx.Module):
    def __init__(self):
        self.stack, self.head = nnx.vmap(NnxBlock)(jnp.arange(3.0)), NnxBlock(3.0)

    def __call__(self, x):
        loop = nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.head(loop(self.stack, x))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, tag):
        return work(x, self.param("weight", lambda _: jnp.eye(4)), tag), None


class ScannedLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        loop = linen.scan(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True})
        x, _ = loop(name="stack")(x, jnp.arange(3.0))
        return LinenBlock(name="head")(x, jnp.array(3.0))[0]


@pytest.mark.parametrize("library", ["equinox", "nnx", "linen"])
def test_a_scan_over_blocks_is_one_row_with_a_call_for_each(spy, library):
    if library == "equinox":
        train(
            model := layerclock.instrument(ScannedEquinox(jax.vmap(Block)(jnp.arange(3)), Block(3)))
        )
    elif library == "nnx":
        train(model := layerclock.instrument(ScannedNnx()))
    else:
        model, weights = layerclock.instrument(ScannedLinen()), {"weight": jnp.eye(4)}
        params = {"stack": jax.tree.map(lambda x: jnp.stack([x] * 3), weights), "head": weights}
        train(jax.tree_util.Partial(model.apply, {"params": params}))
    stack = charged([(tag, "stack") for tag in range(3)], recomputed=library == "nnx")
    assert set(spy.seen) == stack | charged([(3, "head")])
    assert list(counts(model).items()) == [("stack", (3, True, True)), ("head", (1, True, True))]
    assert layerclock.report(model)["stack"].params // 3 == layerclock.report(model)["head"].params


@pytest.mark.parametrize("fused", [None, True])
def test_a_scan_that_xla_would_make_one_kernel_is_kept_apart_unless_fused_is_asked_for(fused):
    class Tiny(eqx.Module):
        stack: eqx.nn.LayerNorm

        def __call__(self, x):
            return jax.lax.scan(lambda x, norm: (norm(x), None), x, self.stack)[0]

    model = Tiny(jax.vmap(lambda _: eqx.nn.LayerNorm(4))(jnp.arange(3)))
    jax.jit(call)(layerclock.instrument(model, fused=fused), X[0])
    profile = layerclock.report(model)
    assert (profile.fused, profile["stack"].calls) == ((True, 1) if fused else (False, 3))
    assert not fused or "counts as one call" in profile["stack"].note


def test_a_linen_module_that_is_applied_within_the_model_is_its_callers_work(spy):
    class Inner(linen.Module):
        @linen.compact
        def __call__(self, x, tag):
            return LinenBlock(name="block")(x, tag)[0]

    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = LinenBlock(name="block")(x, jnp.array(0.0))[0]
            return Inner().apply(self.variables, x, jnp.array(1.0))

    model, params = layerclock.instrument(Outer()), {"block": {"weight": jnp.eye(4)}}
    train(jax.tree_util.Partial(model.apply, {"params": params}))
    assert set(spy.seen) == charged([(0, "block"), (1, "")])


def test_a_while_loop_counts_the_calls_that_it_makes():
    model = layerclock.instrument(Blocks([Block(0)], call))

    @jax.jit
    def generate(model, x, tokens):
        return jax.lax.fori_loop(0, tokens, lambda _, x: model(x), x)

    for tokens in (1, 4, 6):
        generate(model, X, tokens)
    assert counts(model)["blocks/0"] == (5, True, False)


def test_the_shapes_under_vmap_have_the_batch():
    model = layerclock.instrument(Blocks([Block(0)], call))
    jax.jit(lambda model, x: jax.vmap(model)(x))(model, X)
    profile = layerclock.report(model)
    assert (profile.batch_shape, profile["blocks/0"].output_shape) == ((8, 4), (8, 4))


def test_a_batch_that_an_inner_jit_hides_has_no_size():
    model = layerclock.instrument(Blocks([Block(0)], call))
    jax.jit(jax.vmap(jax.jit(call), (None, 0)))(model, X)
    assert layerclock.report(model).batch_shape is None


def test_a_gradient_penalty_is_part_of_the_backward_pass(spy):
    model = layerclock.instrument(Blocks([eqx.nn.Linear(4, 4, key=jax.random.key(0))], call))

    def penalty(model, x):
        return (jax.grad(lambda x: jnp.tanh(model(x)).sum())(x) ** 2).sum()

    jax.jit(jax.grad(penalty))(model, X[0])
    assert counts(model)["blocks/0"] == (1, True, True)


def test_steps_in_a_scan_are_told_apart_by_a_block():
    model = layerclock.instrument(Blocks([Block(0)], call))

    def step(model, x):
        with layerclock.step():
            gradients = jax.grad(lambda model: model(x).sum())(model)
            return jax.tree.map(jnp.subtract, model, gradients), None

    epoch = jax.jit(lambda model: jax.lax.scan(step, model, jnp.stack([X] * 5))[0])
    epoch(epoch(model))
    profile = layerclock.report(model)
    assert (profile.step.count + profile.warmup, counts(model)["blocks/0"]) == (10, (1, True, True))
