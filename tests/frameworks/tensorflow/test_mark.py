"""`mark` cuts a call into stages, and the marker op's gradient is the mirror marker."""

import pstats

import keras
import numpy as np
import pytest
import tensorflow as tf
from ordering import charges, work_both_ways
from support import COMPILE, X, as_step, assert_timed, fit, paths, same_as_twin
from tensorflow.python.framework import ops

import layerclock
from layerclock import _core, mark
from layerclock._frameworks.tensorflow.op import op_library

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")

CHANNEL = 2**30 + 3


class Staged(keras.Layer):
    """`body(layer, x)` is its call."""

    def __init__(self, body, name="block", **parts):
        super().__init__(name=name)
        self.body, self.parts, self.supports_masking = body, list(parts.values()), True
        self.w = self.add_weight((4,), "random_normal")

    def call(self, x):
        return self.body(self, x)


def model_with(body, execution, first=False, **parts):
    stack = [] if first else [keras.layers.Dense(4, name="stem")]
    model = keras.Sequential([keras.Input((4,)), *stack, Staged(body, **parts)])
    model.compile("sgd", "mse", **COMPILE[execution])
    return model


def charged(body, execution, **options):
    model = layerclock.instrument(model_with(body, execution, **options), fused=False)
    return charges(model, lambda: model.train_on_batch(X, X), execution)


def both_ways(**rows):
    passes = ("forward", "backward")
    return {f"{tag}.{each}": {f"{each} {path}"} for tag, path in rows.items() for each in passes}


def three_stages(layer, x):
    x = work_both_ways(x, "before")
    x = work_both_ways(mark(x, "a"), "a")
    return work_both_ways(mark(x, "b"), "b")


THREE_STAGES = both_ways(before="block", a="block/a", b="block/b")


def test_each_stage_has_its_work_both_ways(execution):
    assert charged(three_stages, execution) == THREE_STAGES


def test_the_backward_boundary_comes_from_the_registered_gradient(execution, monkeypatch):
    registered = ops._gradient_registry._registry[op_library.MARKER]
    monkeypatch.setitem(registered, "type", lambda op, token, *gradients: [None, *gradients])
    unmarked = {f"{tag}.backward": {"backward block/b"} for tag in ("before", "a")}
    assert charged(three_stages, execution) == THREE_STAGES | unmarked


def test_work_on_weights_and_skip_connections_stays_in_its_stage(execution):
    def body(layer, x):
        x = mark(x, "a")
        skipped = work_both_ways(x, "skip")
        x = x * work_both_ways(tf.convert_to_tensor(layer.w), "weight_a")
        x = mark(x, "b")
        return skipped + x * work_both_ways(tf.convert_to_tensor(layer.w) + 1, "weight_b") + skipped

    expected = both_ways(skip="block/a", weight_a="block/a", weight_b="block/b")
    assert charged(body, execution) == expected


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_stage_has_a_backward_pass_though_no_gradient_reaches_its_mark(execution, dtype):
    def body(layer, x):
        x = tf.cast(mark(tf.cast(x, dtype), "a"), "float32")
        return x * work_both_ways(tf.convert_to_tensor(layer.w), "weight")

    assert charged(body, execution, first=True) == both_ways(weight="block/a")


def test_several_tensors_in_one_mark(execution):
    def body(layer, x):
        parts = {"q": work_both_ways(x, "q"), "k": work_both_ways(2 * x, "k"), "size": 4}
        parts = mark(parts, "a")
        return work_both_ways(parts["q"] * parts["k"] / parts["size"], "a")

    assert charged(body, execution) == both_ways(q="block", k="block", a="block/a")


def test_a_second_derivative_goes_to_the_same_stages(execution):
    def cubes(layer, x):
        return mark(mark(x, "a") ** 3, "b") ** 3

    model = layerclock.instrument(model_with(cubes, execution))

    def second_derivative(x):
        with layerclock.step(), tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x)
            return outer.gradient(inner.gradient(y, x), x)

    actual = as_step(second_derivative, execution)(tf.constant(X))
    assert_timed(layerclock.report(model), "block/a", "block/b")
    layerclock.remove(model)
    np.testing.assert_allclose(actual, second_derivative(tf.constant(X)), rtol=1e-3)


def test_the_rows(execution):
    def body(layer, x):
        for _ in range(2):
            x = tf.tanh(mark(x, "own"))
            x = layer.parts[0](mark(x, "calling"))
        return x

    model = model_with(body, execution, dense=keras.layers.Dense(4, name="dense"))
    layerclock.instrument(model).fit(X, X, batch_size=2, verbose=0)
    profile = layerclock.report(model)
    assert paths(profile) == ["stem", "block", "block/own", "block/calling", "block/dense"]
    assert_timed(profile, "block/own", "block/calling", "block/dense")
    own, calling, block = (profile[name] for name in ("own", "calling", "block"))
    assert (own.type, own.calls, own.note) == ("region", 2, None)
    assert calling.note == "includes the layers that are called in it"
    assert (profile.execution, block.output_shape[-1]) == (execution, 4)
    parts = filter(None, (own.backward, calling.backward, block.backward_self))
    assert sum(each.total for each in parts) == pytest.approx(block.backward.total)


def test_marks_in_the_models_own_call(execution, tmp_path):
    class Model(keras.Model):
        def build(self, _):
            self.w = self.add_weight((4, 1))

        def call(self, x):
            return mark(tf.tanh(mark(x, "product") @ self.w), "rest") ** 2

    model = layerclock.instrument(Model())
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(model)
    profile = layerclock.report(model)
    assert (paths(profile), profile.execution) == (["product", "rest"], execution)
    assert_timed(profile, "product", "rest")
    profile.save(tmp_path / "run.prof")
    stats = pstats.Stats(str(tmp_path / "run.prof")).stats
    for phase in ("forward", "backward"):
        assert stats["phase", 0, phase][3] == pytest.approx(profile.phases[phase].total)


def test_a_mark_in_a_function_or_a_branch_lasts_to_its_end(execution):
    def body(layer, x):
        x = helper(tf.tanh(mark(x, "a")))
        return tf.cond(x[0, 0] < 9, lambda: mark(x, "if") ** 2, lambda: x)

    helper = tf.tanh  # while the model is built, which is before `instrument`
    model = layerclock.instrument(model_with(body, execution))
    helper = tf.function(lambda x: tf.tanh(mark(x, "helper")))
    model.train_on_batch(X, X)
    profile = layerclock.report(model)
    assert paths(profile) == ["stem", "block", "block/a", "block/helper", "block/if"]
    assert_timed(profile, "block/a", "block/helper", "block/if")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"depth": 1}, ["stem", "block", "block/a", "block/b"]), ({"only": "stem"}, ["stem"])],
)
def test_a_stage_is_timed_if_its_layer_is(settings, expected):
    model = layerclock.instrument(model_with(three_stages, "graph"), **settings)
    model.train_on_batch(X, X)
    assert paths(layerclock.report(model)) == expected


@pytest.mark.parametrize("every", [1, 2])
def test_training_is_unchanged_with_masks_logits_and_sparse_gradients(execution, every):
    class Lookup(keras.Layer):
        def build(self, _):
            self.table = self.add_weight((5, 4))

        def compute_mask(self, ids, mask=None):
            return ids > 0

        def call(self, ids):
            return tf.gather(mark(tf.convert_to_tensor(self.table), "gather"), ids)

    class Classifier(keras.Model):
        def __init__(self, activation):
            super().__init__()
            self.lookup, self.pool = Lookup(), keras.layers.GlobalAveragePooling1D()
            self.activation = activation

        def call(self, ids):
            x = self.pool(mark(self.lookup(ids), "pool"))
            return mark(self.activation(300 * x), "end")  # without the logits, the loss is clipped

    def run(prepare):
        ids, results = np.array([[1, 2, 0], [3, 0, 0]] * 4, "int32"), []
        for activation in (keras.activations.softmax, tf.nn.softmax):
            model = prepare(Classifier(activation), every=every)
            model.compile("adam", "sparse_categorical_crossentropy", **COMPILE[execution])
            history = model.fit(ids, np.arange(8) % 4, batch_size=2, shuffle=False, verbose=0)
            results += [history.history["loss"], model.get_weights()]
        return results

    for model in same_as_twin(run, exact=execution == "eager"):
        assert_timed(layerclock.report(model), "gather", "pool")


def test_shapes_and_other_kinds_of_autodiff(execution):
    seen = []

    def body(layer, x):
        seen.append(mark(x, "a").shape.as_list() == x.shape.as_list())
        return mark(x**2, "b") ** 2

    def derivatives(x):
        forward = tf.autodiff.ForwardAccumulator(x, tf.ones_like(x))
        with forward, tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return forward.jvp(y), tf.reduce_sum(tape.batch_jacobian(y, x), -1)

    model = layerclock.instrument(model_with(body, execution, first=True))
    for each in as_step(derivatives, execution)(tf.constant(X)):
        np.testing.assert_allclose(each, 4 * X**3, rtol=1e-4)
    assert all(seen)


def test_it_returns_x_itself_while_nothing_is_instrumented():
    x = tf.constant(X)
    assert mark(x, "a") is x
    traced = tf.function(lambda x: tf.constant(mark(x, "a") is x))
    assert traced(x)
    model = layerclock.instrument(model_with(lambda _, x: tf.tanh(mark(x, "a")), "eager"))
    assert mark(x, "a") is x  # outside its steps
    assert mark(symbolic := keras.Input((4,)), "a") is symbolic
    with tf.GradientTape() as tape:
        y = model(x)
    layerclock.remove(model)
    start = _core.position()
    assert tape.gradient(y, model.trainable_weights[0]) is not None
    assert _core.position() == start


def test_a_mark_outside_any_layer_says_what_to_use(execution, complaints):
    model = layerclock.instrument(model_with(lambda _, x: x, execution))
    model.compile("sgd", lambda y, guess: mark(guess, "error") - y, **COMPILE[execution])
    model.train_on_batch(X, X)
    assert paths(layerclock.report(model)) == ["stem", "block"]
    assert complaints.pop() == (
        "layerclock: mark(x, 'error') was called outside any layer, so it has no row. "
        "There, use a block: with layerclock.region('error')."
    )


def test_bad_names():
    with pytest.raises(TypeError, match=r"as in mark\(x, 'attention'\), not a ndarray"):
        mark("attention", X)
    with pytest.raises(ValueError, match="without '/'"):
        mark(X, "a/b")


# The op itself


def through_op(x):
    return op_library.mark(9, [CHANNEL, 1, 0, CHANNEL, 2, 0], [x])[1][0]


def by_tape(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def by_graph(function, x):
    return tf.gradients(function(x), x)[0]


WAYS = [("eager", by_tape), *((e, way) for e in ("graph", "xla") for way in (by_tape, by_graph))]


@pytest.mark.parametrize(("execution", "gradient"), WAYS)
def test_the_gradient_of_the_op_is_its_mirror_image_to_any_order(execution, gradient):
    def derivative(order):
        if order == 0:
            return lambda x: through_op(x) ** 4
        return lambda x: gradient(derivative(order - 1), x)

    for order, value in [(1, 32), (2, 48), (3, 48)]:
        start = _core.position()
        result = as_step(derivative(order), execution)(tf.constant(2.0))
        assert float(result) == pytest.approx(value)
        records = _core.read(start)[0]
        payers = records["code"][records["code"] > 0].reshape(-1, 2).tolist()
        assert payers[:2] == [[1, 2], [2, 1]]
        assert len(payers) >= 2 * order
        assert ([1, 2] in payers[2:]) == (order > 1)  # the mirror of the mirror
        assert set(records["thread_id"][records["code"] > 0]) == {9}


@pytest.mark.parametrize(("execution", "gradient"), WAYS)
@pytest.mark.parametrize("use", ["none", "sparse", "integer"])
def test_gradients_pass_as_through_identity(execution, gradient, use):
    uses = {
        "none": lambda y: tf.stop_gradient(y),
        "sparse": lambda y: tf.gather(y, [2, 0, 2]),
        "integer": lambda y: y * 2,
    }
    found = []

    def run(passing, x):
        result = gradient(lambda x: uses[use](passing(x)), x)
        found.append(type(result))
        return tf.zeros([]) if result is None else tf.convert_to_tensor(result)

    class Marking(tf.Module):
        def __call__(self, x):
            return mark(x, "a")

    x = tf.constant([1, 2, 3], "int32" if use == "integer" else "float32")
    passings = (tf.identity, through_op, layerclock.instrument(Marking()))
    expected, *others = (as_step(run, execution)(each, x).numpy().tolist() for each in passings)
    assert others == [expected] * 2
    assert found == [found[0]] * 3
    assert (found[0] is tf.IndexedSlices) == (use == "sparse")
