"""The drivers for JAX. Each step is one jitted function, which is given a copy of the model."""

import contextlib
import importlib
import types

from drivers import Driver, X, keras_layer, with_keras_weight


class JaxDriver(Driver):
    is_eager = False
    steps_are_programs = True

    def __init__(self):
        self.jax = importlib.import_module("jax")

    def step_function(self, model, forward=None, around=None, backward=None):
        jax = self.jax

        def loss(weights, x):
            with self.copy_with(model, weights) as copy:
                return ((self.rebound(forward, model, copy) if forward else copy)(x) ** 2).mean()

        @jax.jit
        def step(weights, x):
            with around() if around else contextlib.nullcontext():
                value, gradients = jax.value_and_grad(loss)(weights, x)
                return value, jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)

        def run():
            value, weights = step(self.state_of(model), X)
            self.assign(model, weights)
            return float(value)

        return run

    def weights(self, model):
        return self.jax.tree.leaves(self.state_of(model))

    def rebound(self, function, model, copy):
        """The tests' functions name the model, where a user's would be given its copy."""
        values = (cell.cell_contents for cell in function.__closure__)
        cells = [types.CellType(copy if x is model else self.as_constant(x)) for x in values]
        return types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells))

    def as_constant(self, value):
        return value


class NnxDriver(JaxDriver):
    name = "nnx"

    def __init__(self):
        super().__init__()
        self.nnx = importlib.import_module("flax.nnx")

    def dense(self, name, initial, tap):
        layer = self.layer(name, lambda module, x: self.nnx.tanh(tap(x @ module.weight[...])))
        layer.weight = self.nnx.Param(self.jax.numpy.asarray(initial))
        return layer

    def layer(self, _, method):
        return type("Layer", (self.nnx.Module,), {"__call__": method})()

    def state_of(self, model):
        return self.nnx.to_pure_dict(self.nnx.state(model))

    def assign(self, model, weights):
        self.nnx.update(model, weights)

    def copy_with(self, model, weights):
        self.nnx.update(copy := self.nnx.clone(model), weights)
        return contextlib.nullcontext(copy)


class DataclassDriver(JaxDriver):
    """For a library whose modules are dataclasses of the class `base`."""

    def container(self, _, parts, forward):
        return self.module(lambda m, x: forward(x, **{n: getattr(m, n) for n in parts}), **parts)

    def module(self, method, **fields):
        namespace = {"__annotations__": dict.fromkeys(fields, object), "__call__": method}
        return type("Layer", (self.base,), namespace)(**fields)


class EquinoxDriver(DataclassDriver):
    name = "equinox"

    def __init__(self):
        super().__init__()
        self.base = importlib.import_module("equinox").Module

    def dense(self, _, initial, tap):
        tanh, weight = self.jax.numpy.tanh, self.jax.numpy.asarray(initial)
        return self.module(lambda module, x: tanh(tap(x @ module.weight)), weight=weight)

    def state_of(self, model):
        return self.jax.tree.leaves(model)

    def assign(self, model, weights):
        with self.copy_with(model, weights) as copy:
            vars(model).update(vars(copy))

    def copy_with(self, model, weights):
        return contextlib.nullcontext(self.jax.tree.structure(model).unflatten(weights))


class LinenDriver(DataclassDriver):
    name = "linen"

    def __init__(self):
        super().__init__()
        self.linen, self.variables, self.built = importlib.import_module("flax.linen"), {}, []
        self.base = self.linen.Module

    def build(self, description, name="net"):
        model = super().build(description, name)
        self.variables[id(model)] = model.init(self.jax.random.key(0), method=self.call_all)
        self.built.append(model)  # so that its id stays its own
        return model

    def call_all(self, module):
        parts = [getattr(module, name) for name in module.__annotations__]
        parts = [
            each
            for each in parts
            if isinstance(each, self.linen.Module) and each is not module.parent
        ]
        return [module(X), *map(self.call_all, parts)]

    def dense(self, _, initial, tap):
        def call(module, x):
            return self.linen.tanh(tap(x @ module.param("weight", lambda _: initial)))

        return self.module(self.linen.compact(call))

    def state_of(self, model):
        return self.variables[id(model)]

    def assign(self, model, weights):
        self.variables[id(model)] = weights

    def copy_with(self, model, weights):
        return contextlib.nullcontext(model.bind(weights))

    def as_constant(self, value):
        return value.bind(self.variables[id(value)]) if id(value) in self.variables else value


class KerasOnJaxDriver(JaxDriver):
    name = "keras-jax"

    def __init__(self):
        super().__init__()
        self.keras = importlib.import_module("keras")

    def dense(self, name, initial, tap):
        layer = self.layer(name, lambda own, x: self.keras.ops.tanh(tap(x @ own.weight.value)))
        return with_keras_weight(layer, initial)

    def layer(self, name, method):
        return keras_layer(self.keras, name, method)

    def state_of(self, model):
        return [each.value for each in model.trainable_variables]

    def assign(self, model, weights):
        model.set_weights(weights)

    @contextlib.contextmanager
    def copy_with(self, model, weights):
        with self.keras.StatelessScope(list(zip(model.trainable_variables, weights, strict=True))):
            yield model


# By name: what it needs, and how to make it.
JITTED = {
    "nnx": ("flax", NnxDriver),
    "linen": ("flax", LinenDriver),
    "equinox": ("equinox", EquinoxDriver),
    "keras-jax": ("keras:jax", KerasOnJaxDriver),
}
