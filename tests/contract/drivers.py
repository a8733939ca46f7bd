"""Build the same model in each framework, and train it in a loop of the user's own.

A model is described by `Dense` and `Net`. To join the suite, a framework needs a driver here.
"""

import importlib
from dataclasses import dataclass, field

import numpy as np

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


@dataclass(eq=False)
class Dense:
    """`tanh(x @ weight)`. Listed twice, it is one shared layer. `tap` is called on the product."""

    tap: object = None


@dataclass(eq=False)
class Net:
    """`forward(x, **parts)` runs it. By default its parts are called in order."""

    parts: dict = field(default_factory=dict)
    forward: object = None


def net(forward=None, **parts):
    return Net(parts, forward)


def in_order(x, **parts):
    for part in parts.values():
        x = part(x)
    return x


class Names:
    """Those of a container's parts, in an object that no framework would wrap or copy."""

    def __init__(self, names):
        self.listed = dict.fromkeys(names)

    def __iter__(self):
        return iter(self.listed)


class Driver:
    is_eager = True
    steps_are_programs = (
        False  # a step is a run of a compiled function, and not a call of the model
    )

    def build(self, description, name="net"):
        """The same description always gives the same weights."""
        made, weights = {}, np.random.default_rng(1)

        def make(name, spec):
            if not isinstance(spec, Dense | Net):  # a layer that exists
                return spec
            if spec not in made and isinstance(spec, Dense):
                weight = weights.normal(size=(4, 4)).astype("float32") / 2
                made[spec] = self.dense(name, weight, spec.tap or (lambda x: x))
            elif spec not in made:
                parts = {name: make(name, part) for name, part in spec.parts.items()}
                made[spec] = self.container(name, parts, spec.forward or in_order)
            return made[spec]

        return make(name, description)

    def container(self, name, parts, forward):
        names = Names(parts)
        layer = self.layer(name, lambda self, x: forward(x, **{n: getattr(self, n) for n in names}))
        layer.names = names
        for each in parts.items():
            setattr(layer, *each)
        return layer

    def put(self, container, name, description):
        """Replace a part, or add one at the end."""
        setattr(container, name, self.build(description, name))
        container.names.listed[name] = None

    def delete(self, container, name):
        delattr(container, name)
        del container.names.listed[name]

    def train(self, model, steps=3, **options):
        step = self.step_function(model, **options)
        for _ in range(steps):
            step()


class TensorFlowDriver(Driver):
    """`library` is "keras", "tf_keras" or "module"."""

    def __init__(self, library, is_eager):
        self.name, self.is_eager = library, is_eager
        self.tf = importlib.import_module("tensorflow")
        self.keras = None if library == "module" else importlib.import_module(library)

    def dense(self, name, initial, tap):
        tf = self.tf
        layer = self.layer(name, lambda self, x: tf.tanh(tap(x @ self.weight)))
        if self.keras:
            return with_keras_weight(layer, initial)
        layer.weight = tf.Variable(initial)
        return layer

    def layer(self, name, method):
        unconverted = self.tf.autograph.experimental.do_not_convert(method)
        if self.keras:
            return keras_layer(self.keras, name, unconverted)
        call = {"__call__": lambda self, x: unconverted(self, x)}
        layer = type("Layer", (self.tf.Module,), call)(name=name)
        layer.built = True
        return layer

    def step_function(self, model, forward=None, around=None, backward=None):
        """`around` and `backward` give a `with` block for the step and for its backward pass."""
        tf, weights = self.tf, list(model.trainable_variables)

        def step(x):
            with around() if around else tf.name_scope("step"):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((forward or model)(x) ** 2)
                with backward() if backward else tf.name_scope("backward"):
                    gradients = tape.gradient(loss, weights)
                for weight, gradient in zip(weights, gradients, strict=True):
                    if gradient is not None:
                        weight.assign_sub(0.1 * gradient)
            return loss

        run = step if self.is_eager else tf.function(step, autograph=False)
        return lambda: float(run(tf.constant(X)))

    def predict(self, model):
        return model(self.tf.constant(X)).numpy()

    def optimizer_step(self, action):
        return keras_optimizer_step(importlib.import_module("keras"), action)

    def weights(self, model):
        return [weight.numpy() for weight in model.trainable_variables]

    def watched(self, x, forward, backward):
        """`x`, through an op that calls `forward`, and whose gradient calls `backward`."""

        @self.tf.custom_gradient
        def op(x):
            forward()
            return self.tf.identity(x), lambda gradient: (backward(), gradient)[1]

        return op(x)


class TorchDriver(Driver):
    name = "torch"

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def dense(self, name, initial, tap):
        module = self.layer(name, lambda self, x: tap(x @ self.weight).tanh())
        module.weight = self.torch.nn.Parameter(self.torch.tensor(initial))
        return module

    def layer(self, _, method):
        return type("Layer", (self.torch.nn.Module,), {"forward": method})()

    def step_function(self, model, forward=None, around=None, backward=None):
        torch = self.torch

        def step():
            with around() if around else torch.enable_grad():
                model.zero_grad()
                loss = (forward or model)(torch.tensor(X)).square().mean()
                with backward() if backward else torch.enable_grad():
                    loss.backward()
                for weight in self.parameters(model):
                    if weight.grad is not None:
                        weight.data -= 0.1 * weight.grad
            return loss.item()

        return step

    def predict(self, model):
        with self.torch.no_grad():
            return model(self.torch.tensor(X)).numpy()

    def optimizer_step(self, action):
        class Optimizer(self.torch.optim.Optimizer):
            def step(self):
                action()

        return Optimizer([self.torch.zeros(1)], {}).step

    def weights(self, model):
        return [weight.detach().numpy() for weight in self.parameters(model)]

    def parameters(self, model):
        return list(model.parameters())

    def watched(self, x, forward, backward):
        class Watched(self.torch.autograd.Function):
            @staticmethod
            def forward(_, x):
                forward()
                return x.clone()

            @staticmethod
            def backward(_, gradient):
                backward()
                return gradient

        return Watched.apply(x)


class KerasTorchDriver(TorchDriver):
    name = "keras"

    def __init__(self):
        super().__init__()
        self.keras = importlib.import_module("keras")

    def dense(self, name, initial, tap):
        layer = self.layer(name, lambda self, x: tap(x @ self.weight.value).tanh())
        return with_keras_weight(layer, initial)

    def layer(self, name, method):
        return keras_layer(self.keras, name, method)

    def parameters(self, model):
        return [weight.value for weight in model.trainable_weights]

    def optimizer_step(self, action):
        return keras_optimizer_step(self.keras, action)


def keras_layer(keras, name, method):
    layer = type("Layer", (keras.layers.Layer,), {"call": lambda self, x: method(self, x)})(
        name=name
    )
    layer.built = True
    return layer


def with_keras_weight(layer, initial):
    layer.weight = layer.add_weight(name="weight", shape=(4, 4))
    layer.weight.assign(initial)
    return layer


def keras_optimizer_step(keras, action):
    """A function that steps an optimizer, whose update calls `action`."""

    class Optimizer(keras.optimizers.SGD):
        def update_step(self, *_):
            action()

    optimizer, weight = Optimizer(), keras.Variable(0.0)
    optimizer.build([weight])
    return lambda: optimizer.apply([keras.ops.zeros(())], [weight])


# By name: the library that it needs, and how to make it.
EAGER = {
    "keras": ("keras:tensorflow", lambda: TensorFlowDriver("keras", True)),
    "tf_keras": ("tf_keras", lambda: TensorFlowDriver("tf_keras", True)),
    "module": ("tensorflow", lambda: TensorFlowDriver("module", True)),
    "torch": ("torch", TorchDriver),
    "keras-torch": ("keras:torch", KerasTorchDriver),
}
TRACED = {
    "keras-graph": ("keras:tensorflow", lambda: TensorFlowDriver("keras", False)),
    "tf_keras-graph": ("tf_keras", lambda: TensorFlowDriver("tf_keras", False)),
    "module-graph": ("tensorflow", lambda: TensorFlowDriver("module", False)),
}
