"""Small models of Flax NNX, Linen and Equinox, and a spy that sees who pays for an op."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import layerclock
from layerclock import _core
from layerclock._frameworks.jax.session import sessions

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def counts(model, mode=None):
    """For each row: its calls a step, and whether it has a forward and a backward time."""
    rows = layerclock.report(model, mode)
    return {row.path: (row.calls, bool(row.forward), bool(row.backward)) for row in rows}


class Spy:
    """Its op notes, as it and its gradient run, whom the newest model's latest record charges."""

    def __init__(self):
        self.seen, self.start = [], _core.position()

    def note(self, side, tag, value):
        session = next(reversed(sessions.values()))
        records = _core.read(self.start)[0]
        codes = records["code"][records["channel"] == session.journal.channel]
        payer, paths = session.journal.payers[codes[-1]], session.tree.timed_paths()
        path = paths[payer.layers[-1]] if payer.layers else ""
        self.seen.append((side, round(float(np.ravel(tag)[0])), payer.phase, path))
        return np.asarray(value)

    def __call__(self, x, tag):
        """`tag` is a weight, so that blocks which share a trace are told apart."""

        def op(side, x, tag):
            call = partial(self.note, side)
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return jax.pure_callback(call, shape, tag, x, vmap_method="expand_dims")

        watched = jax.custom_vjp(partial(op, "op"))
        watched.defvjp(
            lambda x, tag: (op("op", x, tag), tag), lambda tag, g: (op("gradient", g, tag), None)
        )
        return watched(x, jax.lax.stop_gradient(tag))


class NnxBlock(nnx.Module):
    def __init__(self, rngs, width=16):
        self.up, self.drop = nnx.Linear(4, width, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.norm, self.down = nnx.BatchNorm(width, rngs=rngs), nnx.Linear(width, 4, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.drop(nnx.gelu(self.norm(self.up(x)))))


class NnxNet(nnx.Module):
    def __init__(self, width=16):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([NnxBlock(rngs, width) for _ in range(2)])
        self.head = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.gelu(linen.Dense(16, name="up")(x))
        return x + linen.Dense(4, name="down")(linen.Dropout(0.2, deterministic=False)(hidden))


class LinenNet(linen.Module):
    width: int = 4

    @linen.compact
    def __call__(self, x):
        jitted = linen.jit(LinenBlock)  # both blocks would share its trace
        return linen.Dense(self.width, name="head")(jitted(name="b")(jitted(name="a")(x)))


class EquinoxNet(eqx.Module):
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, width=16):
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = [eqx.nn.MLP(4, 4, width, 1, key=key) for key in keys[:2]]
        self.head = eqx.nn.Linear(4, 4, key=keys[2])

    def __call__(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def loss_of(outputs):
    return optax.l2_loss(outputs).mean()


class NnxTraining:
    """Each of these is its library's usual loop. `step` returns the loss."""

    def __init__(self, **sizes):
        self.model = NnxNet(**sizes)
        self.optimizer = nnx.Optimizer(self.model, optax.adam(0.01), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: loss_of(model(x)))(model)
            optimizer.update(model, gradients)
            return loss

        self.step = lambda x=X: step(self.model, self.optimizer, x)

    def arrays(self):
        return jax.tree.leaves(nnx.state(self.model, (nnx.Param, nnx.BatchStat)))


class LinenTraining:
    def __init__(self, **sizes):
        self.model, optimizer = LinenNet(**sizes), optax.adam(0.01)
        params = self.model.init(jax.random.key(0), X)
        self.state = params, optimizer.init(params), jax.random.key(1)

        def step(state, x):
            params, moments, key = state
            key, dropout = jax.random.split(key)
            loss, gradients = jax.value_and_grad(
                lambda params: loss_of(self.model.apply(params, x, rngs={"dropout": dropout}))
            )(params)
            updates, moments = optimizer.update(gradients, moments)
            return loss, (optax.apply_updates(params, updates), moments, key)

        self.jitted = jax.jit(step, donate_argnums=0)

    def step(self, x=X):
        loss, self.state = self.jitted(self.state, x)
        return loss

    def arrays(self):
        return jax.tree.leaves(self.state[0])


class EquinoxTraining:
    def __init__(self, **sizes):
        self.model, optimizer = EquinoxNet(**sizes), optax.adam(0.01)
        self.moments = optimizer.init(eqx.filter(self.model, eqx.is_array))

        @eqx.filter_jit(donate="all-except-first")
        def step(x, model, moments):
            loss, gradients = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m)(x)))(model)
            updates, moments = optimizer.update(gradients, moments)
            return loss, eqx.apply_updates(model, updates), moments

        self.jitted = step

    def step(self, x=X):
        loss, self.model, self.moments = self.jitted(jnp.asarray(x), self.model, self.moments)
        return loss

    def arrays(self):
        return jax.tree.leaves(eqx.filter(self.model, eqx.is_array))


TRAININGS = {"nnx": NnxTraining, "linen": LinenTraining, "equinox": EquinoxTraining}
