"""Train every stock Keras layer, loss, metric and optimizer, beside an untouched twin.

Usage: python stock_keras.py [graph] [xla]. It fails if one that trains untouched is not timed, or
trains differently. Those that cannot run in an execution are listed.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import layerclock

# Values for the constructors' required arguments, by name.
ARGUMENTS = {
    **dict.fromkeys(("units", "filters", "kernel_size", "pool_size", "n", "num_heads"), 2),
    **dict.fromkeys(("key_dim", "head_dim", "num_query_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("output_dim", "output_size", "num_classes", "dimension"), 4),
    **dict.fromkeys(("height", "width", "input_dim", "num_bins", "max_number"), 4),
    **dict.fromkeys(("rate", "stddev", "scale", "factor", "height_factor", "width_factor"), 0.2),
    **dict.fromkeys(("precision", "recall", "sensitivity", "specificity"), 0.5),
    "activation": "relu",
    "dims": (2, 1),
    "target_shape": (-1,),
    "target_class_ids": [0],
    "equation": "ab,bc->ac",
    "output_shape": 3,
    "function": keras.ops.tanh,
    "fn": keras.losses.mean_squared_error,
}
EXTRA: dict[str, Callable[[], dict[str, Any]]] = {
    "Bidirectional": lambda: {"layer": keras.layers.LSTM(2)},
    "TimeDistributed": lambda: {"layer": keras.layers.Dense(2)},
    "SpectralNormalization": lambda: {"layer": keras.layers.Dense(2)},
    "RNN": lambda: {"cell": keras.layers.GRUCell(2)},
    "Pipeline": lambda: {"layers": [keras.layers.Rescaling(2.0)]},
    "LossScaleOptimizer": lambda: {"inner_optimizer": keras.optimizers.SGD()},
    "CategoryEncoding": lambda: {"num_tokens": 4, "output_mode": "one_hot"},
    "Discretization": lambda: {"bin_boundaries": [0.0]},
    "IntegerLookup": lambda: {"vocabulary": [1, 2]},
    "StringLookup": lambda: {"vocabulary": ["a", "b"]},
    "TextVectorization": lambda: {"vocabulary": ["a", "b"], "output_sequence_length": 2},
    "StackedRNNCells": lambda: {"cells": [keras.layers.GRUCell(2)]},
    "Dot": lambda: {"axes": 1},
    "GroupNormalization": lambda: {"groups": 1},
    "RandomPosterization": lambda: {"factor": 4},
    "STFTSpectrogram": lambda: {"frame_length": 2, "frame_step": 1, "fft_length": 2},
    "MelSpectrogram": lambda: {"fft_length": 4, "sequence_stride": 2, "num_mel_bins": 2},
}
SHAPES = [(6, 6, 3), (6, 3), (6,), (6, 1), (4, 4, 4, 3), (2, 4, 4, 4, 3)]
CALLS: list[Callable[[Any, Any], Any]] = [
    lambda layer, x: layer(x),
    lambda layer, x: layer([x, x]),
    lambda layer, x: layer(x, x),
    lambda layer, x: keras.layers.RNN(layer)(x),
    lambda layer, x: layer([keras.ops.cast(x[:, :1], "int32")] * 2),
    lambda layer, x: layer(keras.layers.Lambda(tf.strings.as_string, (1,))(x[:, :1])),
    lambda layer, x: layer(x, [x[:, :2]] * len(keras.tree.flatten(layer.state_size)))[0],
]
UNSTABLE = "its weights hang on rounding: untouched, they differ between graph mode and XLA too"
Case = Callable[[], tuple[Any, dict[str, Any], Any]]  # a model, what to compile it with, labels


def stock(module: Any, base: type) -> list[type]:
    classes = (each for _, each in inspect.getmembers(module, inspect.isclass))
    return list(dict.fromkeys(c for c in classes if issubclass(c, base) and c is not base))


def make(kind: type) -> Any:
    parameters = inspect.signature(kind.__init__).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.name in ARGUMENTS]
    return kind(**{name: ARGUMENTS[name] for name in required} | EXTRA.get(kind.__name__, dict)())


def model_around(body: Callable[[Any], Any], shape: tuple[int, ...]) -> Any:
    x = keras.Input(shape, batch_size=4)
    y = keras.ops.cast(body(keras.layers.Dense(shape[-1], name="first")(x)), "float32")
    return keras.Model(x, keras.layers.Dense(1, name="last")(keras.ops.reshape(y, (4, -1))))


def layer_cases(kind: type) -> Iterator[Case]:
    for shape in SHAPES:
        for call in CALLS:
            yield lambda s=shape, c=call: (model_around(lambda x: c(make(kind), x), s), {}, (4, 1))


def compile_cases(kind: type, argument: str) -> Iterator[Case]:
    def case(shape: tuple[int, ...], labels: tuple[int, ...]) -> Any:
        stack = [keras.layers.Dense(4, name="first"), keras.layers.Dense(4, "sigmoid", name="last")]
        model, made = keras.Sequential([keras.Input(shape), *stack]), make(kind)
        if argument != "metrics":
            return model, {argument: made}, labels
        return model, {"metrics": [made], "loss": lambda _, y: keras.ops.mean(y)}, labels

    for shape, labels in (
        ((3,), (4, 4)),
        ((3,), (4,)),
        ((9, 3), (4, 2)),
        ((6, 6, 3), (4, 6, 6, 4)),
    ):
        yield lambda shape=shape, labels=labels: case(shape, labels)


def train(case: Case, execution: str, prepare: Callable[[Any], Any]) -> Any:
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model, options, labels = case()
    model.compile(**{"optimizer": "sgd", "loss": "mse"} | options, jit_compile=execution == "xla")
    random = np.random.default_rng(0)
    x = random.random((4, *model.inputs[0].shape[1:]), "float32")
    y = random.integers(2, size=labels).astype("float32")
    prepare(model)
    for _ in range(2):
        model.train_on_batch(x, y)
    return model


def same_weights(model: Any, twin: Any) -> bool:
    pairs = zip(model.get_weights(), twin.get_weights(), strict=True)
    return all(np.allclose(*pair, rtol=1e-3, atol=1e-5, equal_nan=True) for pair in pairs)


def fault_in(cases: Iterator[Case], execution: str) -> str | None:
    """None if it is timed and unchanged, and empty if it does not run untouched either."""
    for case in cases:
        try:
            twin = train(case, execution, lambda model: model)
        except Exception:
            continue
        try:
            model = train(case, execution, layerclock.instrument)
            profile = layerclock.report(model)
            layerclock.remove(model)
            if not same_weights(model, twin):
                other = train(case, "graph" if execution == "xla" else "xla", lambda model: model)
                return "the weights differ" if same_weights(other, twin) else UNSTABLE
        except Exception as error:
            return " ".join(str(error).split())[:300]
        is_timed = profile["first"].forward and profile["last"].backward
        return " ".join(profile.notes) or (None if is_timed else "a layer has no time")
    return ""


def main(executions: list[str]) -> bool:
    logging.disable(logging.WARNING)
    everything = dict.fromkeys(stock(keras.layers, keras.Layer), layer_cases)
    for argument, module, base in (
        ("loss", keras.losses, keras.Loss),
        ("metrics", keras.metrics, keras.Metric),
        ("optimizer", keras.optimizers, keras.Optimizer),
    ):
        everything |= dict.fromkeys(stock(module, base), lambda k, a=argument: compile_cases(k, a))
    passed = True
    for execution in executions:
        faults = {}
        for kind, cases in everything.items():
            faults[kind] = fault = fault_in(cases(kind), execution)
            if fault:
                print(f"{execution}: {kind.__name__}: {fault}", flush=True)
        skipped = [kind.__name__ for kind, fault in faults.items() if fault == ""]
        good = sum(fault is None for fault in faults.values())
        print(f"{execution}: {good} of {len(faults) - len(skipped)} are timed and train the same.")
        print(f"These did not run untouched: {', '.join(skipped)}", flush=True)
        passed &= set(faults.values()) <= {None, "", UNSTABLE}
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or ["graph", "xla"]))
