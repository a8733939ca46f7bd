"""TensorFlow and XLA on the make-believe GPUs, where a matrix product takes exactly 1 ms."""

import threading
from functools import partial

import keras
import numpy as np
import pytest
import script
import tensorflow as tf
from keras import layers
from ordering import describe, last_call, optimised_hlo
from programs import compiled_program, first_compiled_call
from support import COMPILE, X, as_step, fit, steps
from tensorflow.python.framework import kernels

import layerclock
from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import sessions

Y = X[:, ::-1].copy()
PRODUCTS = {"first": (1, 1), "block": (2, 4), "block/a": (1, 2), "block/b": (1, 2), "head": (1, 2)}


def compiled_model(stack, execution, dtype="float32", **options):
    model = keras.Sequential([keras.Input((4,), dtype=dtype), *stack])
    model.compile("sgd", "mse", **COMPILE[execution], **options)
    return model


def dense_model(execution, **options):
    block = keras.Sequential([layers.Dense(4, "tanh", name=name) for name in "ab"], name="block")
    stack = [layers.Dense(4, name="first"), block, layers.Dense(4, name="head")]
    return compiled_model(stack, execution, **options)


def milliseconds(profile):
    return {
        row.path: tuple(round(each.max * 1e3, 3) for each in (row.forward, row.backward))
        for row in profile
    }


def train(model):
    model.train_on_batch(X, Y)


class Placed(keras.Layer):
    def __init__(self, device):
        super().__init__(name="placed")
        self.device, self.bias = device, self.add_weight((4,))

    def call(self, x):
        with tf.device(self.device):
            return keras.ops.add(x @ tf.tanh(x[:4]), self.bias)


def around(layer, execution):
    stack = [layers.Dense(4, name="before"), layer, layers.Dense(4, name="after")]
    return compiled_model(stack, execution)


def closing_devices(model, step):
    """For each payer, the devices of the markers that end its stays."""
    step()
    start = _core.position()
    step()
    session = sessions[id(model)]
    records = _core.read(start)[0]
    records = records[records["channel"] == session.journal.channel]
    found = {}
    for payer, stream in zip(records["code"][:-1], records["stream"][1:], strict=True):
        found.setdefault(describe(session, payer), set()).add(
            collector.stream_names.get(stream, "CPU")
        )
    return found


def test_the_kernels_are_registered():
    op_library.load()
    registered = kernels.get_registered_kernels_for_op(op_library.MARKER).kernel
    assert {each.device_type: list(each.host_memory_arg) for each in registered} == {
        "CPU": [],
        "GPU": ["token", "next_token"],
        "XLA_CPU_JIT": [],
        "XLA_GPU_JIT": [],
    }


@pytest.mark.parametrize(
    ("execution", "steps_per_execution"),
    [*((each, 1) for each in COMPILE), ("graph", 2), ("xla", 2)],
)
def test_rows_hold_the_time_of_their_own_kernels(execution, steps_per_execution):
    model = layerclock.instrument(dense_model(execution, steps_per_execution=steps_per_execution))
    model.fit(X, Y, batch_size=2, verbose=0)
    profile = layerclock.report(model)
    assert milliseconds(profile) == PRODUCTS
    assert (profile.execution, profile.device, profile.clock) == (execution, "GPU:0", "cuda_events")
    assert (steps(profile), profile.dropped, profile.fused) == (4, 0, execution == "xla")
    assert profile.phases.backward.median == pytest.approx(7e-3, abs=1e-6)
    for row in profile:
        assert row.clock == "cuda_events"
        assert row.forward_host.count == row.backward_host.count == row.forward.count


def test_own_loop(execution):
    model = layerclock.instrument(dense_model(execution))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    step = as_step(step, execution)
    for _ in range(3):
        step(X)
    assert milliseconds(layerclock.report(model)) == PRODUCTS


def test_stages_hold_their_own_kernels_and_marks_move_no_tensor(execution):
    class Staged(keras.Layer):
        def build(self, _):
            self.first, self.second = self.add_weight((4, 4)), self.add_weight((4, 4))

        def call(self, x):
            x = tf.tanh(layerclock.mark(x, "a") @ self.first)
            x, _ = layerclock.mark((x, tf.shape(x)), "b")
            return tf.tanh(x @ self.second) @ self.second

    def traffic():
        train(model)
        kinds = ["synchronise", "copy to host", "copy to device", "copy between devices"]
        before = list(map(script.count, kinds))
        train(model)
        return [script.count(kind) - n for kind, n in zip(kinds, before, strict=True)]

    model = around(Staged(name="block"), execution)
    untouched = traffic()
    layerclock.instrument(model)
    assert traffic() == untouched
    found = milliseconds(layerclock.report(model))
    assert [found[path] for path in ("block", "block/a", "block/b")] == [(3, 6), (1, 2), (2, 4)]


def test_sampled_steps_are_compared_on_the_gpus_clock(execution):
    model = layerclock.instrument(dense_model(execution), every=3)
    model.fit(X, Y, batch_size=2, epochs=4, verbose=0)
    profile = layerclock.report(model)
    assert (profile.step.count, milliseconds(profile)) == (5, PRODUCTS)
    assert profile.overhead == pytest.approx(1, abs=1e-4)


def test_markers_are_switched_off_under_xla_where_there_are_seeded_ops():
    noise = layers.Lambda(lambda x: x + tf.random.normal([4], seed=1))
    model = layerclock.instrument(around(noise, "xla"), every=3)
    counts = []
    for _ in range(10):
        train(model)
        counts.append(script.count("cuEventRecord"))
    profile = layerclock.report(model)
    assert (profile.step.count, profile["after"].calls, profile.dropped) == (3, 1, 0)
    assert len(set(counts)) == 4  # the untimed steps record no event


def with_integers(execution):
    def to_ids(x):
        """Some of these int32 tensors lie on the host, and some on the device."""
        ids = tf.cast(x, tf.int32) % 5 + tf.shape(x)[1] - 4
        return tf.argmax(tf.one_hot(ids, 5), -1, tf.int32)

    stack = [layers.Lambda(to_ids, (4,)), layers.Embedding(5, 4), layers.Reshape((16,))]
    return compiled_model([*stack, layers.Dense(4)], execution), X


def with_strings(execution):
    parts = [layers.Lambda(f, (4,)) for f in (tf.strings.strip, tf.strings.to_number)]
    return compiled_model([*parts, layers.Dense(4)], execution, "string"), tf.strings.as_string(X)


@pytest.mark.parametrize(
    ("build", "execution"),
    [
        *((lambda execution: (dense_model(execution), X), each) for each in COMPILE),
        *((with_integers, each) for each in COMPILE),
        (with_strings, "graph"),
        (lambda execution: (around(Placed("CPU:0"), execution), X), "graph"),
        (lambda execution: (around(Placed("GPU:1"), execution), X), "graph"),
    ],
)
def test_markers_neither_synchronise_nor_move_tensors(build, execution):
    def traffic(prepare):
        model, x = build(execution)
        prepare(model).train_on_batch(x, Y)
        kinds = ["synchronise", "copy to host", "copy to device", "copy between devices"]
        before = list(map(script.count, kinds))
        model.train_on_batch(x, Y)
        if prepare is layerclock.instrument:
            assert steps(layerclock.report(model)) == 2
        return {kind: script.count(kind) - n for kind, n in zip(kinds, before, strict=True)}

    assert traffic(layerclock.instrument) == traffic(lambda model: model)


IMAGES = np.ones((800, 250), "float32")  # at 10 ns a byte, a batch of 200 takes 2 ms to copy


def by_fit(model, _):
    model.fit(IMAGES, IMAGES[:, :125], batch_size=200, verbose=0)


def by_own_loop(model, execution, fetch_inside=False, convert=lambda x: x):
    batches = iter(tf.data.Dataset.from_tensor_slices(IMAGES).batch(200))
    step = as_step(lambda x: model(next(batches) if fetch_inside else x), execution)
    for _ in range(4):
        with layerclock.step():
            step(None if fetch_inside else convert(next(batches)))


@pytest.mark.parametrize(
    ("run", "execution", "copy"),
    [
        *((by_fit, each, 3) for each in COMPILE),  # the targets take 1 ms
        *((by_own_loop, each, 2) for each in COMPILE),
        *((partial(by_own_loop, convert=np.asarray), each, 2) for each in COMPILE),
        (partial(by_own_loop, fetch_inside=True), "graph", 2),
    ],
)
def test_the_one_copy_of_a_batch_to_the_gpu_is_data(run, execution, copy):
    stack = [layers.Dense(4, name="first"), layers.Dense(125, name="head")]
    model = keras.Sequential([keras.Input((250,)), *stack])
    model.compile("sgd", "mse", **COMPILE[execution])
    layerclock.instrument(model)
    with script.slow_copies(10):
        run(model, execution)
    profile = layerclock.report(model)
    products = 2 + (3 if run is by_fit else 0)
    if run is by_fit and profile.fused:  # as without markers, XLA copies the head's old weights
        products += 4 * 125 * 4 * 10e-6
    found = [each.median * 1e3 for each in (profile.phases.data, profile["first"].forward)]
    assert found == pytest.approx([copy, 1], abs=0.01)
    assert profile.step.median * 1e3 == pytest.approx(copy + products, abs=0.01)


def test_a_compiled_module_copies_its_batch_only_once():
    class Compiled(tf.Module):
        @tf.function
        def __call__(self, x):
            return tf.matmul(x, x, transpose_b=True)

    model = layerclock.instrument(Compiled())
    with script.slow_copies(10):
        by_own_loop(model, "eager")
    assert layerclock.report(model).step.median * 1e3 == pytest.approx(2 + 1, abs=0.01)


def test_a_batch_that_only_the_cpu_reads_is_not_copied():
    def shrink(x):
        with tf.device("CPU:0"):
            return x[:4, :4]

    model = keras.Sequential([keras.Input((250,)), layers.Lambda(shrink), layers.Dense(4)])
    with script.slow_copies(10):
        by_own_loop(layerclock.instrument(model), "graph")
    assert layerclock.report(model).step.median * 1e3 == pytest.approx(1, abs=0.01)


def test_the_token_is_not_fetched_from_a_compiled_call_inside_a_graph():
    def copies(prepare):
        model = prepare(dense_model("xla"))
        inner = tf.function(model, jit_compile=True)
        outer = tf.function(lambda x: model(inner(x)))
        x = outer(tf.constant(X))
        before = script.count("copy to host") + script.count("copy to device")
        outer(x)
        if prepare is layerclock.instrument:
            assert layerclock.report(model)["head"].forward.max == pytest.approx(1e-3, abs=1e-6)
        return script.count("copy to host") + script.count("copy to device") - before

    assert copies(layerclock.instrument) == copies(lambda model: model)


def test_the_marked_resnet_is_the_untouched_one():
    model = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=10)
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=True)
    step = partial(model.train_on_batch, tf.ones((4, 64, 64, 3)), tf.zeros(4, tf.int32))
    untouched = compiled_program(step, "GPU:0")
    layerclock.instrument(model)
    marked = compiled_program(step, "GPU:0")
    assert marked.markers > 2 * 53  # convolutions
    assert marked._replace(markers=0) == untouched


def test_markers_before_fusion_copy_no_input_of_a_convolution():
    stack = [layer for _ in range(2) for layer in (layers.Conv2D(8, 3), layers.Rescaling(2))]
    model = layerclock.instrument(keras.Sequential([keras.Input((9, 9, 8)), *stack]), fused=False)
    model.compile("sgd", "mse", jit_compile=True)
    step = partial(model.train_on_batch, tf.ones((64, 9, 9, 8)), tf.ones((64, 5, 5, 8)))
    hlo = optimised_hlo(*first_compiled_call(step), "GPU:0").decode()
    assert "layerclock_mark" in hlo
    assert [x for x in hlo.splitlines() if " select(" in x and "[64,7,7,8]" in x] == []


@pytest.mark.parametrize("fused", [None, True])
def test_products_that_xla_merges_are_split_by_their_size_or_kept_apart(fused):
    x = keras.Input((4,))
    both = [layers.Dense(size, name=name)(x) for name, size in (("narrow", 2), ("wide", 6))]
    model = layerclock.instrument(keras.Model(x, both), fused=fused)
    step = as_step(model, "xla")
    for _ in range(4):
        step(X)
    profile = layerclock.report(model)
    times = [round(profile[name].forward.median * 1e3, 3) for name in ("narrow", "wide")]
    assert (profile.fused, times) == ((True, [0.25, 0.75]) if fused else (False, [1, 1]))
    assert profile["narrow"].fused_with == (("wide",) if fused else ())
    assert ("~" in str(profile["wide"])) == bool(fused)


def test_xla_copies_only_the_token_for_a_marker():
    model = layerclock.instrument(dense_model("xla"), fused=False)
    hlo = optimised_hlo(*last_call(lambda: train(model)), "GPU:0").decode()
    assert "layerclock_mark" in hlo
    assert [line for line in hlo.splitlines() if " copy(" in line and " = s32[] " not in line] == []


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_layer_on_the_cpu_leaves_the_others_on_the_gpu(execution):
    model = layerclock.instrument(around(Placed("CPU:0"), execution))
    train(model), train(model)
    profile = layerclock.report(model)
    assert milliseconds(profile) == {"before": (1, 1), "placed": (0, 2), "after": (1, 2)}
    assert profile["placed"].forward_host.median > 0
    if execution == "graph":
        assert "has work on the CPU" in profile["placed"].note


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_layer_on_a_second_gpu_is_closed_by_a_marker_there(execution):
    model = layerclock.instrument(around(Placed("GPU:1"), execution))
    found = closing_devices(model, lambda: train(model))
    closers = [found[f"forward {name}"] for name in ("before", "placed", "after")]
    assert closers == [{"GPU:0"}, {"GPU:1"}, {"GPU:0"}]
    assert layerclock.report(model).device == "GPU:0+GPU:1"


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_layer_that_hands_its_input_on_is_closed_where_it_worked(execution):
    class Both(Placed):
        def call(self, x):
            return x, super().call(x)

    x = keras.Input((4,))
    model = keras.Model(x, layers.Add()(Both("GPU:1")(layers.Dense(4)(x))))
    model.compile("sgd", "mse", **COMPILE[execution])
    layerclock.instrument(model)
    assert closing_devices(model, lambda: train(model))["forward placed"] == {"GPU:1"}


@pytest.mark.parametrize(("scope", "clock"), [("GPU:1", "cuda_events"), ("CPU", "steady_clock")])
def test_a_device_scope_is_followed(execution, scope, clock):
    with tf.device(scope):
        model = layerclock.instrument(dense_model(execution))
        found = closing_devices(model, lambda: train(model))
    assert set().union(*found.values()) == {scope}
    profile = layerclock.report(model)
    assert (profile.device, profile.clock, profile["head"].clock) == (scope, clock, clock)


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_each_replica_has_its_own_gpu(execution):
    reduction = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(cross_device_ops=reduction).scope():
        model = layerclock.instrument(dense_model(execution))
    train(model), train(model)
    replicas = layerclock.report(model).replicas
    assert [replica.device for replica in replicas] == ["GPU:0", "GPU:1"]
    assert list(map(milliseconds, replicas)) == [PRODUCTS] * 2


def test_each_replica_runs_a_fused_program_of_its_own():
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        model = layerclock.instrument(dense_model("graph"))

    @tf.function(jit_compile=True)
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    step = tf.function(lambda: strategy.run(gradients, [tf.constant(X)]))
    for _ in range(3):
        step()
    replicas = layerclock.report(model).replicas
    assert [(x.device, x.fused, steps(x)) for x in replicas] == [("GPU:0", 1, 3), ("GPU:1", 1, 3)]
    assert list(map(milliseconds, replicas)) == [PRODUCTS] * 2


@pytest.mark.parametrize("call", ["cuEventRecord", "cuEventQuery", "cuEventElapsedTime"])
def test_a_driver_error_costs_one_step(execution, call):
    model = layerclock.instrument(dense_model(execution))
    train(model)
    layerclock.reset(model)
    script.fail(call, skip=8)
    for _ in range(3):
        train(model)
    profile = layerclock.report(model)
    assert (profile.step.count, milliseconds(profile)) == (2, PRODUCTS)
    assert profile.dropped > 0
    assert "Steps are left out (1) because the CUDA driver reported an error" in profile.notes[0]


def test_host_time_is_not_shown_when_no_event_can_be_recorded(execution):
    model = layerclock.instrument(dense_model(execution))
    script.fail("cuEventRecord", times=2**62)
    try:
        fit(model)
    finally:
        script.fail("cuEventRecord", times=0)
    with pytest.raises(layerclock.LayerclockError, match=r"left out \(4\).*CUDA driver"):
        layerclock.report(model)


@pytest.mark.parametrize("other_execution", ["graph", "xla"])
def test_steps_that_overlap_on_a_gpu_are_left_out(other_execution):
    other = layerclock.instrument(dense_model(other_execution))
    train(other)

    def interrupt(x):
        if tf.executing_eagerly() and interruptions.pop(0):
            thread = threading.Thread(target=train, args=[other])
            thread.start(), thread.join()
        return x

    interruptions = [False, True, False]
    model = layerclock.instrument(around(layers.Lambda(interrupt, (4,)), "eager"))
    for _ in range(3):
        train(model)
    train(other)
    for each in (model, other):
        profile = layerclock.report(each)
        assert profile.step.count == 1
        assert "left out (1) because another thread's step" in profile.notes[0]
    assert milliseconds(profile) == PRODUCTS


def test_training_does_not_wait_for_the_gpu_and_remove_frees_the_events(compiled):
    model = layerclock.instrument(dense_model(compiled))
    train(model)
    with script.Stream.of_last_product().held():
        for _ in range(300):  # enough for a harvest to fall due
            train(model)
    assert layerclock.report(model).step.count == 300
    assert script.count("live events") > 0
    layerclock.remove(model)
    assert script.count("live events") == 0


def test_removing_the_last_model_leaves_the_events_of_another_framework():
    model, stream = layerclock.instrument(dense_model("graph")), script.Stream()
    with script.another_framework():
        train(model)
        start = _core.position()
        with stream.held():
            stream.spend(script.MILLISECOND)
            _core.write([0, 0, 0], 1, _core.stream_number(stream.handle))
            layerclock.remove(model)
        assert _core.harvest(start)[0]["fault"].tolist() == [0]
    assert script.count("live events") == 0


def test_the_gpu_benchmark_passes(problems_in_part):
    assert problems_in_part("tensorflow_planted") == []


def test_costs_are_counted_and_the_probe_runs_on_the_gpu(execution):
    model = layerclock.instrument(dense_model(execution), costs=True)
    for _ in range(3):
        train(model)
    profile = layerclock.report(model)
    assert milliseconds(profile) == PRODUCTS
    assert profile["block"].forward_flops == 2 * (2 * 8 * 4 * 4)
    trial = next(sessions[id(model)].probe(profile).products("float32", 32))
    trial.run()
    start = script.now()
    trial.run()  # it returns only once the GPU has done its products
    assert round((script.now() - start) * 1e3) == trial.amount / (2 * 32**3)
