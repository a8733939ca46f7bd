"""Which rows and steps a Keras model gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import (
    COMPILE,
    NESTED_PATHS,
    X,
    Y,
    assert_timed,
    fit,
    nested_model,
    paths,
    same_as_twin,
    steps,
)

import layerclock


def test_fit_gives_every_layer_a_row(execution):
    model = nested_model(execution)
    assert layerclock.instrument(model) is model
    fit(model, epochs=2)
    profile = layerclock.report(model)

    assert (profile.model, profile.mode, profile.execution) == ("net", "train", execution)
    assert (profile.device, profile.batch_shape) == ("CPU", (2, 4))
    assert (profile.step.count, profile.warmup, profile.dropped, profile.notes) == (7, 1, 0, ())
    assert paths(profile) == NESTED_PATHS
    assert_timed(profile, *NESTED_PATHS)
    row = profile["inner"]
    assert row is profile["block/inner"]
    assert (row.name, row.type, row.depth, row.params) == ("inner", "Dense", 2, 20)
    assert (row.output_shape, row.calls, row.clock, row.note) == ((2, 4), 1, "steady_clock", None)
    assert (profile["block"].params, row.forward.count) == (40, 7)


def test_the_parts_add_up_in_every_step(execution):
    model = layerclock.instrument(nested_model(execution, metrics=["mae"]))
    fit(model)
    profile = layerclock.report(model)

    def total(timings):
        return np.sum([timing.samples for timing in timings if timing], axis=0)

    observed = [phase for phase, timing in profile.phases.items() if timing]
    assert observed == ["data", "forward", "loss", "backward", "optimizer", "metrics", "other"]
    np.testing.assert_allclose(total(profile.phases.values()), profile.step.samples)
    for each in ("forward", "backward"):
        own = [getattr(row, f"{each}_self") for row in profile.layers]
        outside = profile._outside.get(each)
        np.testing.assert_allclose(total([*own, outside]), profile.phases[each].samples)
        np.testing.assert_allclose(total(own[1:4]), getattr(profile["block"], each).samples)


def test_events_nest_and_follow_the_passes(execution):
    model = layerclock.instrument(nested_model(execution))
    fit(model)
    events = [event for event in layerclock.report(model).events if event.step == 2]
    assert [event.start for event in events] == sorted(event.start for event in events)
    order = list(dict.fromkeys((event.phase, event.path) for event in events if event.path))
    backward = ["head", "block", "block/last", "block/inner", "first"]
    assert order == [("forward", p) for p in NESTED_PATHS] + [("backward", p) for p in backward]
    block, inner = (next(e for e in events if e.path == p) for p in ("block", "block/inner"))
    assert block.start <= inner.start < inner.end <= block.end


def test_modes_are_never_mixed(execution):
    model = layerclock.instrument(nested_model(execution))
    model.predict(X, batch_size=4, verbose=0)
    model.predict_on_batch(X[:4])
    assert layerclock.report(model).mode == "predict"
    fit(model, validation_data=(X[:4], Y[:4]))
    model.train_on_batch(X[:2], Y[:2])
    model.evaluate(X, Y, batch_size=2, verbose=0)
    model.test_on_batch(X[:2], Y[:2])

    assert layerclock.report(model).mode == "train"
    reports = {mode: layerclock.report(model, mode) for mode in ("train", "test", "predict")}
    assert {mode: steps(each) for mode, each in reports.items()} == {
        "train": 5,
        "test": 7,
        "predict": 3,
    }
    assert {each.execution for each in reports.values()} == {execution}
    for mode in ("test", "predict"):
        assert (reports[mode]["head"].backward, reports[mode]["head"].note) == (None, None)


def test_steps_per_execution(compiled):
    def run(prepare):
        model = prepare(nested_model(compiled, steps_per_execution=3))
        fit(model, epochs=2, validation_data=(X, Y))
        return model.get_weights(), model.predict(X, batch_size=2, verbose=0)

    (model,) = same_as_twin(run)
    profile = layerclock.report(model)
    assert (profile.step.count, profile.warmup, profile.execution) == (7, 1, compiled)
    assert (profile["inner"].calls, profile.phases.data.count) == (1, 7)
    assert [steps(layerclock.report(model, mode)) for mode in ("test", "predict")] == [8, 4]


def test_instrument_before_compile_after_fit_and_again(compiled):
    def run(prepare):
        model = nested_model(compiled)
        fit(model)
        prepare(model)
        fit(model)
        prepare(model, depth=1)
        model.compile("adam", "mae", **COMPILE[compiled])
        fit(model)
        return model.get_weights()

    profile = layerclock.report(same_as_twin(run)[0])
    assert (paths(profile), steps(profile)) == (["first", "block", "head"], 4)
    assert profile["block"].forward == profile["block"].forward_self


def test_steps_that_ran_another_way_are_kept_apart():
    model = layerclock.instrument(nested_model("graph"))
    fit(model, epochs=2)
    model.compile("sgd", "mse", jit_compile=True)
    fit(model)
    profile = layerclock.report(model)
    assert (profile.execution, steps(profile)) == ("xla", 4)
    assert profile.notes == ("Steps that ran in graph mode (8) are not included.",)


def test_a_new_shape_is_warm_up_when_xla_compiles_without_a_trace():
    model = layerclock.instrument(nested_model())
    step = tf.function(model, input_signature=[tf.TensorSpec((None, 4))], jit_compile=True)
    for size in (2, 2, 3, 3, 2, 5):
        step(X[:size])
    profile = layerclock.report(model)
    assert step.experimental_get_tracing_count() == 1
    assert (profile.warmup, profile.step.count) == (3, 3)


def test_a_retrace_is_warm_up():
    model = layerclock.instrument(nested_model())
    for size in (3, 3, 2) * 2:
        model.train_on_batch(X[:size], Y[:size])
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count, profile.batch_shape) == (2, 4, (3, 4))
    assert profile["first"].output_shape == (None, 4)


def test_only_warm_up_is_shown_and_said_to_be():
    model = layerclock.instrument(nested_model())
    model.train_on_batch(X, Y)
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count) == (1, 1)
    assert "Every step was warm-up" in str(profile)


def test_reset_forgets_and_snapshots_stay():
    model = layerclock.instrument(nested_model())
    fit(model)
    before = layerclock.report(model)
    layerclock.reset(model)
    with pytest.raises(layerclock.LayerclockError, match="No step of 'net' has been timed"):
        layerclock.report(model)
    fit(model, epochs=2)
    after = layerclock.report(model)
    assert (before.step.count, after.step.count, after.warmup) == (3, 8, 0)
    assert len(after.lifecycle.get_stats("fit")[2]) == 1


def test_report_while_training_runs():
    model = layerclock.instrument(nested_model())
    seen = []

    class Look(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(steps(layerclock.report(model)))

    fit(model, callbacks=[Look()])
    assert seen == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"only": "block/*"}, ["block/inner", "block/last"]),
        ({"only": ["head", "block"]}, ["block", "head"]),
        ({"only": "*st", "depth": 1}, ["first"]),
    ],
)
def test_only(settings, expected):
    model = layerclock.instrument(nested_model(), **settings)
    fit(model)
    profile = layerclock.report(model)
    assert paths(profile) == expected
    assert_timed(profile, *expected)


def test_shared_layers_operations_and_frozen_layers(execution):
    inputs = keras.Input((4,))
    shared = layers.Dense(4, name="shared")
    x = layers.Dense(4, trainable=False, name="frozen")(inputs)
    x = layers.Dropout(0.0, name="idle")(shared(shared(x)) * x)
    model = keras.Model(inputs, layers.Dense(1, name="head")(x))
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(layerclock.instrument(model))
    profile = layerclock.report(model)

    assert paths(profile) == ["frozen", "shared", "multiply", "idle", "head"]
    assert [row.calls for row in profile.layers] == [1, 2, 1, 1, 1]
    assert (profile["multiply"].type, profile["multiply"].params) == ("Multiply", 0)
    assert_timed(profile, "shared", "multiply")
    assert profile["idle"].forward.count == 3
    assert profile["frozen"].forward.count == 3
    if execution != "eager":  # an eager tape works out gradients that nobody asked for
        assert profile["frozen"].backward is None
        assert profile["frozen"].note == "no gradient is computed for it"


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_subclassed_model_with_unusual_parts(execution):
    class Holder(layers.Layer):
        def __init__(self):
            super().__init__(name="holder")
            self.part = layers.Dense(4, name="part")

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.spare, self.ignored = (
                layers.Dense(2, name="spare"),
                layers.Dense(2, name="ignored"),
            )
            self.holder, self.twins = Holder(), [layers.Dense(4, name="twin") for _ in range(2)]
            self.listed = layers.Dense(4, name="listed")
            self.chain = keras.Sequential([self.listed], name="chain")

        def build(self, input_shape):
            self.late = layers.Dense(1, name="late")

        def call(self, x):
            self.ignored(x)
            x = layers.ReLU()(self.holder.part(x))
            return self.late(self.chain(self.twins[1](self.twins[0](x))))

    model = layerclock.instrument(Net())
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(model)
    profile = layerclock.report(model)

    ran = ["holder", "holder/part", "twin", "twin#2", "chain", "chain/listed", "late"]
    assert [path for path in paths(profile) if path != "ignored"] == [*ran, "spare"]
    assert_timed(profile, *ran)
    assert profile["holder"].note == "not called itself: these are its children's times"
    assert profile["spare"].forward is None
    assert profile["spare"].note.startswith("did not run: not called")
    assert (profile["ignored"].forward is None) == (execution != "eager")


def test_recurrent_layers_are_leaves():
    stack = [layers.LSTM(3, return_sequences=True, name="lstm")]
    stack += [layers.TimeDistributed(layers.Dense(1), name="each")]
    model = keras.Sequential([keras.Input((2, 2)), *stack])
    model.compile("sgd", "mse")
    layerclock.instrument(model).train_on_batch(X.reshape(8, 2, 2), Y)
    profile = layerclock.report(model)
    assert paths(profile) == ["lstm", "each"]
    assert_timed(profile, "lstm", "each")


def test_a_layer_in_a_loop_counts_its_calls(compiled):
    class Net(keras.Model):
        def build(self, input_shape):
            self.again = layers.Dense(4, name="again")
            self.again.build(input_shape)

        def call(self, x):
            for _ in tf.range(3):
                tf.autograph.experimental.set_loop_options(maximum_iterations=3)
                x = self.again(x)
            return x

    model = Net()
    model.build((None, 4))
    model.call = tf.autograph.experimental.do_not_convert(tf.function(model.call))
    model.compile("sgd", "mse", **COMPILE[compiled])
    fit(layerclock.instrument(model))
    assert layerclock.report(model)["again"].calls == 3


def test_a_layer_hidden_in_an_earlier_trace_says_so():
    class Compiled(layers.Layer):
        def build(self, input_shape):
            self.hidden = layers.Dense(1, name="hidden")
            self.hidden.build(input_shape)

        @tf.function
        def call(self, x):
            return self.hidden(x)

    model = keras.Sequential([keras.Input((4,)), Compiled(name="outer")])
    model.compile("sgd", "mse")
    fit(layerclock.instrument(model))
    profile = layerclock.report(model)
    assert_timed(profile, "outer")
    assert profile["hidden"].forward is None
    assert "traced before instrument()" in profile["hidden"].note


def test_a_model_and_its_part_can_both_be_instrumented(execution):
    model = nested_model(execution)
    block = layerclock.instrument(model.get_layer("block"))
    fit(layerclock.instrument(model))
    whole, part = layerclock.report(model), layerclock.report(block)
    assert (paths(whole), paths(part)) == (NESTED_PATHS, ["inner", "last"])
    assert (part.mode, steps(part), steps(whole)) == ("train", 4, 4)


def test_a_layer_that_an_input_pipeline_calls_is_not_timed():
    model = layerclock.instrument(nested_model())
    first = model.get_layer("first")
    fit_data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2).map(lambda x, y: (first(x), y))
    model.fit(fit_data, verbose=0, shuffle=False)
    assert layerclock.report(model)["first"].calls == 1
    with pytest.raises(layerclock.LayerclockError, match="No predict step"):
        layerclock.report(model, "predict")


def test_each_turn_of_a_compiled_loop_over_the_layers_is_a_step(compiled):
    """As in `generate`, where one embedding is called at both ends."""
    model = layerclock.instrument(nested_model())
    first, block = model.layers[:2]

    def generate(x):
        return tf.while_loop(
            lambda *_: True, lambda x: [first(block(first(x)))], [x], maximum_iterations=5
        )

    tf.function(generate, jit_compile=compiled == "xla")(tf.constant(X))
    profile = layerclock.report(model)
    assert (steps(profile), profile["first"].calls, profile["inner"].calls) == (5, 2, 1)


def test_a_new_model_made_of_the_layers_is_timed(execution):
    backbone = layerclock.instrument(nested_model())
    model = keras.Sequential([keras.Input((4,)), *backbone.layers[:2], layers.Dense(1)])
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(model)
    profile = layerclock.report(backbone)
    assert (steps(profile), profile["inner"].backward.count, profile["head"].forward) == (
        4,
        3,
        None,
    )


def test_pop_and_add(execution):
    model = layerclock.instrument(nested_model(execution))
    fit(model)
    model.pop()
    model.add(layers.Dense(1, name="head"))
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(model)
    profile = layerclock.report(model)
    assert (paths(profile), profile["head"].backward.count) == (NESTED_PATHS, profile.step.count)
    assert profile["head"].note.startswith("was replaced")


def test_a_loss_that_holds_a_legacy_function():
    model = keras.Sequential([keras.Input((10, 4)), layers.Dense(5, name="logits")])
    model.compile("sgd", keras.losses.CTC(), jit_compile=False)
    layerclock.instrument(model).train_on_batch(np.ones((2, 10, 4)), np.ones((2, 3), "int32"))
    profile = layerclock.report(model)
    assert profile.phases.loss and profile["logits"].backward
