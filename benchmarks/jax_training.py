"""Models of Equinox for the benchmarks, and a loop that trains one with Adam."""

import tempfile
import time
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from planted_rows import multiply

import layerclock

KEY, CLASSES = jax.random.key(0), 10


class Block(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width, key):
        self.norms = [eqx.nn.LayerNorm(width) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(width // 64 or 1, width, key=key)
        self.up = eqx.nn.Linear(width, 4 * width, key=key)
        self.down = eqx.nn.Linear(4 * width, width, key=key)

    def __call__(self, x):
        x += self.attention(*[jax.vmap(self.norms[0])(x)] * 3)
        return x + jax.vmap(lambda x: self.down(jax.nn.gelu(self.up(self.norms[1](x)))))(x)


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, blocks, width):
        self.embedding = eqx.nn.Embedding(1024, width, key=KEY)
        self.blocks = [Block(width, key) for key in jax.random.split(KEY, blocks)]
        self.head = eqx.nn.Linear(width, CLASSES, key=KEY)

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(0))


class Cnn(eqx.Module):
    convolutions: list
    norms: list
    head: eqx.nn.Linear

    def __init__(self, *widths):
        pairs = enumerate(zip((3, *widths), widths, strict=False))
        self.convolutions = [eqx.nn.Conv2d(a, b, 3, 1 + n % 2, 1, key=KEY) for n, (a, b) in pairs]
        self.norms = [eqx.nn.GroupNorm(4, width) for width in widths]
        self.head = eqx.nn.Linear(widths[-1], CLASSES, key=KEY)

    def __call__(self, x):
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = jax.nn.relu(norm(convolution(x)))
        return self.head(x.mean((1, 2)))


class Trainer:
    def __init__(self, kind, sizes, batch_shape, **settings):
        """With `settings`, it is instrumented. Its class is its own, which keeps twins apart."""
        self.model = type(kind.__name__, (kind,), {})(*sizes)
        if settings:
            layerclock.instrument(self.model, **settings)
        x = np.random.default_rng(0).uniform(0, 1024, batch_shape)
        self._x = jnp.asarray(x, "int32") if kind is Transformer else jnp.asarray(x / 1024)
        weights, rest = eqx.partition(self.model, eqx.is_array)
        optimizer, labels = optax.adam(1e-4), np.arange(len(x)) % CLASSES
        weights = jax.tree.map(jnp.copy, weights)  # they will be donated
        self.state, self._structure = jax.tree.flatten((weights, optimizer.init(weights)))

        def loss(weights, x):
            logits = jax.vmap(eqx.combine(weights, rest))(x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        @partial(jax.jit, donate_argnums=0)
        def step(state, x):
            weights, moments = self._structure.unflatten(state)
            updates, moments = optimizer.update(jax.grad(loss)(weights, x), moments)
            return jax.tree.leaves((optax.apply_updates(weights, updates), moments))

        self._step = step

    def seconds(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            self.state = self._step(self.state, self._x)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / steps

    def seconds_under_profiler(self, steps):
        """With the time to stop it, which is when it works through what it has recorded."""
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                start = time.perf_counter()
                self.seconds(steps)
            return (time.perf_counter() - start) / steps

    def differs_from(self, other):
        """In how many arrays."""
        return sum(not np.array_equal(*pair) for pair in zip(self.state, other.state, strict=True))


class Costly(eqx.Module):
    """Its passes are nothing but so many matrix products."""

    matrix: jax.Array
    products: tuple = eqx.field(static=True)

    def __call__(self, x, key=None):
        forward, backward = self.products
        costly = jax.custom_vjp(lambda x, matrix: multiply(x, matrix, forward))
        costly.defvjp(
            lambda x, matrix: (multiply(x, matrix, forward), matrix),
            lambda matrix, gradient: (multiply(gradient, matrix, backward), None),
        )
        return costly(x, self.matrix)


def planted_step(model, x):
    outputs, pullback = jax.vjp(model, x)
    return pullback(outputs)
