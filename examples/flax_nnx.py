"""Time a Flax NNX model in its usual jitted step. One block has a far wider MLP than the rest."""

import numpy as np
import optax
from flax import nnx

import layerclock


class Block(nnx.Module):
    def __init__(self, width, hidden, rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(self.norm(x))))


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.narrow, self.wide = Block(128, 256, rngs), Block(128, 2048, rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.wide(self.narrow(x)))


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main():
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(512, 128)).astype("float32"), random.integers(10, size=512)
    model = layerclock.instrument(Classifier(nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for _ in range(200):
        train_step(model, optimizer, x, labels)
    print(layerclock.report(model))


if __name__ == "__main__":
    main()
