"""Find out that XLA would refuse the markers, before a batch is lost to that.

With `steps_per_execution`, Keras fetches a batch in a graph, and only then has XLA compile the step
for it. If that fails, the batch cannot be put back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary, flag
from layerclock._frameworks.tensorflow.markers.names import name_of_original


def check(library: FunctionLibrary, definitions: Sequence[Any]) -> None:
    """Raise if a marked function does not compile, where its original does. Nothing is run.

    The sizes that a trace leaves open are guessed. If the original fails too, the guess was bad.
    """
    fetches = any(node.op.startswith("IteratorGetNext") for d in definitions for node in d.node_def)
    for definition in definitions[:-1] if fetches else ():
        name = definition.signature.name
        graph = library.graph(original := name_of_original(name))
        if graph is None or not flag(definition, "_XlaMustCompile"):
            continue
        tokens = [tf.constant(_core.SWITCHED_OFF)] * (
            len(definition.signature.input_arg) - len(graph.inputs)
        )
        if not private_tf.compiles(name, graph, tokens) and private_tf.compiles(
            original, graph, []
        ):
            raise ValueError("XLA does not compile it with markers")
