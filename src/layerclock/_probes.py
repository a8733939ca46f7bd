"""The public functions that run steps of their own: `ops`, `time_layer` and `sweep`."""

from __future__ import annotations

import sys
from typing import Any, Literal

from layerclock._frameworks.dispatch import JAX, PYTORCH, TENSORFLOW, entry_for, framework_for
from layerclock._frameworks.protocol import Framework
from layerclock._microbench import sweeping
from layerclock._microbench.grid import Grid
from layerclock._microbench.rounds import checked_budget
from layerclock._microbench.runner import LayerRunner, Settings
from layerclock._model.ops import Ops
from layerclock._model.profile import Row
from layerclock._model.records import TENSORFLOW_EXECUTIONS, Execution
from layerclock._model.sweep import Sweep


def ops(
    model: Any,
    x: Any,
    y: Any = None,
    layer: Any = None,
    *,
    training: bool = True,
    execution: Execution | None = None,
) -> Ops:
    """Run a few steps on one batch, and list the ops in each layer and pass with their times.

    Weights, optimizer, metrics, random state and any recording are left as they were.

    Args:
        model: A Keras model, a `tf.Module` or a `torch.nn.Module`, instrumented or not.
        x: One batch of inputs. In PyTorch, a tuple or a dict holds several arguments.
        y: Its labels. Without them, the backward pass starts from a stand-in loss.
        layer: List only this layer and those in it: a name, a path or the layer itself.
            The name of a phase, such as "optimizer", lists that phase.
        training: False lists the ops of inference.
        execution: "eager", "graph" or "xla". By default, as the model was compiled.
    """
    if execution is not None and execution not in TENSORFLOW_EXECUTIONS:
        raise ValueError(f"execution must be 'eager', 'graph' or 'xla', not {execution!r}.")
    return framework_for(model).ops(model, x, y, layer, training, execution)


def time_layer(
    layer: Any,
    input_shape: Any,
    *,
    execution: Literal["graph", "xla", "eager"] | None = None,
    training: bool = True,
    dtype: Any = None,
    input_gradient: bool = True,
    budget: float = 3.0,
) -> Row:
    """Time one layer alone, forward and backward, and leave it as it was.

    Args:
        layer: A Keras layer, or a module of TensorFlow, PyTorch, Flax or Equinox, built or not.
        input_shape: A shape with its batch size, an example tensor, or a list or dict of those.
        execution: In TensorFlow, "graph", the default, or "xla". PyTorch and JAX have one each.
        training: False times inference, which has no backward pass.
        dtype: A dtype or policy to compute in, or an integer dtype for the generated input.
        input_gradient: False leaves out the input's gradient, as a model's first layer does.
        budget: Seconds after which to stop even if the medians are not steady.
    """
    settings = Settings(input_shape, execution, training, dtype, input_gradient)
    return sweeping.time_alone(layer, _runner_of, settings, checked_budget(budget))


def sweep(
    layer: Any,
    input_shape: Any = None,
    *,
    input_channels: Any = None,
    batch_size: Any = None,
    execution: Any = None,
    training: Any = True,
    dtype: Any = None,
    input_gradient: Any = True,
    budget: float = 1.0,
    progress: bool = True,
    **arguments: Any,
) -> Sweep:
    """Time a layer at each point of a grid. Each argument that is a list is an axis.

    A point that fails keeps its error. After Ctrl-C, the points timed so far are returned.

    Args:
        layer: A layer to vary, which is left as it was, or a class or function that makes one.
        input_shape: As for `time_layer`. By default, the shape that the layer has in its model.
        input_channels: Replaces the size of the input's channel axis.
        batch_size: Replaces the size of the input's first axis. Where that is open, it is 32.
        execution: As for `time_layer`.
        training: As for `time_layer`.
        dtype: As for `time_layer`.
        input_gradient: As for `time_layer`.
        budget: The most seconds to time each point for.
        progress: False shows no progress.
        **arguments: For the layer's constructor, such as `filters=[16, 32, 64]`.
    """
    is_factory = callable(layer) and entry_for(type(layer)) is None
    if is_factory and input_shape is None:
        raise ValueError("A factory has no input of its own. Pass input_shape.")
    runner = (_framework_of_factory(layer) if is_factory else framework_for(layer)).layer_runner(
        "sweep"
    )
    if input_shape is None:
        input_shape = runner.usual_shape(layer)
    sizes = {"input_shape": input_shape, "input_channels": input_channels, "batch_size": batch_size}
    ways = {"execution": execution, "training": training, "dtype": dtype}
    grid = Grid.parse({**arguments, **sizes, **ways, "input_gradient": input_gradient})
    if not is_factory:
        runner.check_arguments(layer, grid.arguments)
    make_bench = sweeping.bench_maker(layer, is_factory, grid, runner, _runner_of)
    name = getattr(layer, "__name__", "layer") if is_factory else _name_of(layer)
    return sweeping.run(name, grid, make_bench, checked_budget(budget), progress)


def _name_of(layer: Any) -> str:
    return str(getattr(layer, "name", None) or type(layer).__name__)


def _framework_of_factory(factory: Any) -> Framework:
    """A function does not say what it makes, so go by what the user has imported."""
    if isinstance(factory, type) and (entry := entry_for(factory)):
        return entry.load()
    imported = (x for x in (TENSORFLOW, PYTORCH, JAX) if x.library in sys.modules)
    return next(imported, TENSORFLOW).load()


def _runner_of(layer: Any) -> LayerRunner:
    return framework_for(layer).layer_runner("Timing a layer alone")
