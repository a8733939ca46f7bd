"""Find out between which markers a piece of work lies, without timing anything.

`work(x, tag)` plants an op that can be recognised. For a compiled step, `charges` reads the graph
that TensorFlow ran, or XLA's optimised program, and proves from its edges that each such op can run
only between two neighbouring markers. For an eager step it reads the order of the records.
"""

import re
from collections import defaultdict
from itertools import pairwise
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.eager import context

from layerclock import _core
from layerclock._frameworks.tensorflow.hooks.trackers import eager_tracker
from layerclock._frameworks.tensorflow.session import sessions

_PROBE_CHANNEL = 2**30
_tags = []


def work(x, tag):
    if tf.executing_eagerly():
        _tags.append(tag)
        _core.write((_PROBE_CHANNEL, len(_tags) - 1, 0), eager_tracker().thread_id)
    return tf.sin(x, name=f"WORK-{tag}-END")


def work_both_ways(x, tag):
    @tf.custom_gradient
    def both(x):
        return work(x, f"{tag}.forward"), lambda dy: work(dy, f"{tag}.backward")

    return both(x)


class Working(keras.layers.Layer):
    """Works in its forward pass, on its weight alone, and for each of its two gradients."""

    def build(self, input_shape):
        self.scale = self.add_weight(shape=input_shape[-1:], initializer="random_normal")

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        @tf.custom_gradient
        def scaled(x, scale):
            def gradient(dy):
                for_scale = tf.reduce_sum(dy * x, axis=0)
                return work(dy * scale, f"{self.name}.dx"), work(for_scale, f"{self.name}.dw")

            return work(x * scale, f"{self.name}.forward"), gradient

        return scaled(x, work_both_ways(tf.convert_to_tensor(self.scale), f"{self.name}.weight"))


def working(name, path=None, dx=True, dw=True):
    """Where the work of a `Working` layer belongs."""
    forward, backward = ({f"{each} {path or name}"} for each in ("forward", "backward"))
    expected = {f"{name}.forward": forward, f"{name}.weight.forward": forward}
    expected |= {f"{name}.dx": backward} if dx else {}
    return expected | ({f"{name}.dw": backward, f"{name}.weight.backward": backward} if dw else {})


def charges(model, step, execution):
    """Run `step`, and return for each tag the places that its work is charged to."""
    session = sessions[id(model)]
    if execution == "eager":
        return _eager_charges(session, step)
    name, arguments = last_call(step)
    graph = read_hlo(optimised_hlo(name, arguments)) if execution == "xla" else read_function(name)
    found = proven_charges(session, *graph)
    for tag, places in found.items() if execution == "xla" else ():
        if tag.endswith(".forward"):  # XLA may redo a layer's own forward work for its gradient
            places -= {each.replace("forward", "backward") for each in places if "forward" in each}
    return found


def last_call(step):
    """The name and the arguments of the last function that `step` has the runtime execute."""
    with mock.patch.object(
        context.Context, "call_function", autospec=True, side_effect=context.Context.call_function
    ) as spy:
        step()
    _, name, arguments, _ = spy.call_args.args
    return name.decode(), arguments


def optimised_hlo(name, arguments, device="CPU:0"):
    device = f"/job:localhost/replica:0/task:0/device:{device}"
    return context.context().get_compiler_ir(device, None, name, [], arguments, "optimized_hlo")


def read_function(name):
    return read_nodes(context.context().get_function_def(name).node_def)


def charges_after_grappler(model, step):
    with context.collect_graphs(optimized=True) as graphs:
        step()
    return proven_charges(sessions[id(model)], *read_nodes(graphs[-1].node))


def read_nodes(nodes):
    """Each node's inputs, each marker's stamps and each node's tags."""
    inputs, markers, tags = {}, {}, {}
    for node in nodes:
        inputs[node.name] = [] if node.op in ("Shape", "ZerosLike") else list(node.input)
        if node.op == "IdentityN":  # Grappler splits it up
            inputs |= {f"{node.name}:output:{i}": [ref] for i, ref in enumerate(node.input)}
        if node.op == "LayerclockMark":
            markers[node.name] = list(node.attr["stamps"].list.i)
        elif node.op == "Sin":
            tags[node.name] = re.findall(r"WORK-(\S+?)-END", node.name)[-1:]

    def source(ref):
        return ref if ref in inputs else ref.lstrip("^").partition(":")[0]

    return {node: [source(ref) for ref in refs] for node, refs in inputs.items()}, markers, tags


def read_hlo(hlo):
    """The same for an XLA program's entry computation. A fusion has the tags of what it holds."""
    text = hlo.decode()
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", text, re.M | re.S))

    def tags_in(line):
        found = re.findall(r"WORK-(\S+?)-END", line)[-1:] if " sine(" in line else []
        for callee in re.findall(r"(?:calls|to_apply)=%([\w.-]+)", line):
            found += [tag for inner in bodies[callee].splitlines() for tag in tags_in(inner)]
        return found

    inputs, markers, tags = {}, {}, {}
    for line in bodies[re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1]].splitlines():
        name, *inputs[name] = re.findall(r"%([\w.-]+)", line)
        tags[name] = tags_in(line)
        if '"layerclock_mark"' in line:
            stamps = re.search(r"array<i32:?([^>]*)>", line)[1]
            markers[name] = [int(number) for number in re.findall(r"-?\d+", stamps)]
    return inputs, markers, tags


def ancestors(inputs, node):
    found, unvisited = set(), list(inputs[node])
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found.add(node)
            unvisited += inputs.get(node, [])
    return found


def proven_charges(session, inputs, markers, tags):
    before = {marker: ancestors(inputs, marker) for marker in markers}
    chain = sorted(markers, key=lambda marker: len(before[marker] & markers.keys()))
    for earlier, later in pairwise(chain):
        assert earlier in before[later], "the markers must run in one order"

    places, place = [], "nobody"
    for marker in chain:
        stamps = markers[marker]
        for channel, payer in zip(stamps[::3], stamps[1::3], strict=True):
            place = describe(session, payer) if channel == session.journal.channel else place
        places.append(place)

    result = defaultdict(set)
    for node, node_tags in tags.items():
        waits_for = ancestors(inputs, node) if node_tags else ()
        opening = max((i for i, marker in enumerate(chain) if marker in waits_for), default=None)
        closing = min((i for i, marker in enumerate(chain) if node in before[marker]), default=None)
        for tag in node_tags if closing is not None else ():
            held = opening is not None and closing == opening + 1
            result[tag].add(places[opening] if held else "not held between two markers")
    return dict(result)


def describe(session, number):
    if number < 0:
        return "nobody"
    payer = session.journal.payers[number]
    if not payer.layers:
        return payer.phase
    paths = {layer.number: layer.path for layer in session.tree.facts()}
    return f"{payer.layers_pass} {paths[payer.layers[-1]]}"


def _eager_charges(session, step):
    step()  # builds the model, which also runs its layers
    start = _core.position()
    step()
    result, place = defaultdict(set), "nobody"
    for _, channel, payer, *_ in _core.read(start)[0].tolist():
        if channel == _PROBE_CHANNEL:
            result[_tags[payer]].add(place)
        elif channel == session.journal.channel and payer != _core.WARM_UP_CODE:
            place = describe(session, payer)
    return dict(result)
