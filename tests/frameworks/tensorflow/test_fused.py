"""Markers that go in after XLA has fused a step."""

import threading
from collections import Counter
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from ordering import describe
from programs import between_markers, compiled_program, compiled_proto
from support import (
    NESTED_PATHS,
    X,
    Y,
    as_step,
    assert_timed,
    fit,
    nested_model,
    same_as_twin,
    steps,
)

import layerclock
from layerclock._frameworks.tensorflow.op import compiler_hook
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._frameworks.xla import custom_calls, marking

needs_hook = pytest.mark.skipif(
    not compiler_hook.is_available(), reason="this TensorFlow has no hook in XLA"
)
IMAGES = np.random.default_rng(0).normal(size=(4, 10, 10, 8)).astype("float32")
LABELS = np.arange(4, dtype="int32")


def small_cnn():
    stack = [
        layers.Conv2D(16, 3, name="conv"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(name="relu"),
        layers.DepthwiseConv2D(3, name="depthwise"),
        layers.MaxPooling2D(name="pool"),
        layers.Flatten(name="flatten"),
        layers.Dense(10, "softmax", name="head"),
    ]
    model = keras.Sequential([keras.Input((10, 10, 8)), *stack])
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=True)
    return model


class Repeated(keras.Model):
    """Calls `inner` in a loop, and one of two layers in a branch."""

    def __init__(self, width):
        super().__init__()
        self.inner, self.taken, self.skipped = (
            layers.Dense(width, name=name) for name in ("inner", "taken", "skipped")
        )
        for layer in self.layers:
            layer.build((None, width))
        self.built = True

    def call(self, x):
        body = lambda i, x: (i + 1, self.inner(x))  # noqa: E731
        x = tf.while_loop(lambda i, _: i < 3, body, (0, x), maximum_iterations=3)[1]
        return tf.cond(x[0, 0] < 1e9, lambda: self.taken(x), lambda: self.skipped(x))


def looping(width=256):
    model, x = Repeated(width), tf.ones((width, width))
    model.compile("sgd", "mse", jit_compile=True)
    return model, x, x


@needs_hook
@pytest.mark.parametrize("build", [lambda: (small_cnn(), IMAGES, LABELS), looping])
def test_without_its_markers_the_program_is_the_untouched_one(build):
    model, x, y = build()
    untouched = compiled_program(partial(model.train_on_batch, x, y))
    marked = compiled_program(partial(layerclock.instrument(model).train_on_batch, x, y))
    assert (untouched.markers, marked.markers > 10) == (0, True)
    assert sorted(marked.kernels) == sorted(untouched.kernels)


@needs_hook
def test_each_kernel_is_held_between_its_markers_and_lost_names_are_found():
    model = layerclock.instrument(small_cnn())
    proto = compiled_proto(partial(model.train_on_batch, IMAGES, LABELS))
    products = Counter(
        describe(sessions[id(model)], stamps[-2])
        for opcodes, stamps in between_markers(proto)
        if opcodes & {"convolution", "dot"}
    )
    expected = {"conv": 1, "depthwise": 2, "head": 2}
    assert products == {f"forward {name}": 1 for name in expected} | {
        f"backward {name}": count for name, count in expected.items()
    }
    instructions = (x for each in proto.hlo_module.computations for x in each.instructions)
    assert any(x.opcode == "convolution" and not x.metadata.op_name for x in instructions)


@needs_hook
@pytest.mark.parametrize(
    ("left_out", "fault"), [("first_inputs", "early"), ("last_results", "late")]
)
def test_the_proof_fails_without_the_operands(monkeypatch, left_out, fault):
    monkeypatch.setattr(custom_calls._Editor, left_out, lambda *_: [])
    model = layerclock.instrument(nested_model("xla"))
    with pytest.raises(AssertionError, match=fault):
        list(between_markers(compiled_proto(partial(model.train_on_batch, X, Y))))


@needs_hook
def test_results_are_the_same_bit_for_bit_and_shared_kernels_are_estimates():
    def run(prepare):
        model = prepare(small_cnn())
        return [model.train_on_batch(IMAGES, LABELS) for _ in range(3)], model.get_weights()

    (model,) = same_as_twin(run, exact=True)
    profile = layerclock.report(model)
    assert (profile.fused, profile.warmup, profile.step.count, profile.notes) == (True, 1, 2, ())
    assert [(row.name, row.calls) for row in profile] == [(x.name, 1) for x in model.layers]
    assert_timed(profile, *(each.name for each in model.layers))
    assert "norm" in profile["relu"].fused_with and "relu" in profile["norm"].fused_with
    assert "forward ~" in str(profile["relu"]) and "XLA (fused)" in str(profile)
    phases = sum(each.total for each in profile.phases.values() if each)
    assert phases == pytest.approx(profile.step.total)


@needs_hook
def test_loops_and_branches_get_markers_of_their_own():
    def run(prepare):
        model, x, y = looping()
        return [
            prepare(model).train_on_batch(x, y),
            model.train_on_batch(x, y),
            model.get_weights(),
        ]

    (model,) = same_as_twin(run, exact=True)
    profile = layerclock.report(model)
    assert profile.fused
    assert {row.name: row.calls for row in profile} == {"inner": 3, "taken": 1, "skipped": 0}
    assert_timed(profile, "inner", "taken")


@needs_hook
def test_a_loop_that_has_lost_its_name_is_not_timed_as_a_whole(monkeypatch):
    monkeypatch.setattr(marking._Marker, "_bodies_called", lambda *_: [])
    model, x, _ = looping()
    step = as_step(layerclock.instrument(model), "xla")
    for _ in range(3):
        step(x)
    profile = layerclock.report(model)
    assert (profile.fused, profile["inner"].calls) == (False, 3)


@needs_hook
def test_of_two_threads_in_a_program_with_a_marked_loop_one_runs_untimed():
    model, x, _ = looping()
    step = as_step(layerclock.instrument(model), "xla")
    expected = step(x)
    (marked,) = (x for each in sessions[id(model)].traced_functions for x in each.copies.values())
    results = []
    with marked.one_at_a_time:
        thread = threading.Thread(target=lambda: results.append(step(x)))
        thread.start(), thread.join()
    step(x)
    np.testing.assert_array_equal(results[0], expected)
    assert steps(layerclock.report(model)) == 2


@needs_hook
@pytest.mark.parametrize("fused", [None, True])
def test_a_loop_that_becomes_one_kernel(fused):
    model, x, _ = looping(width=2)
    step = as_step(layerclock.instrument(model, fused=fused), "xla")
    for _ in range(4):
        step(x)
    profile = layerclock.report(model)
    assert (profile.fused, profile["inner"].calls) == ((True, 1) if fused else (False, 3))
    assert ("one kernel" in (profile["inner"].note or "")) == bool(fused)


@needs_hook
@pytest.mark.parametrize("fused", [None, True, False])
def test_by_default_no_convolution_is_hidden_in_anothers_kernel(fused):
    first, second = (layers.Conv2D(32, 3, activation="relu", name=name) for name in "ab")
    stack = [first, layers.MaxPooling2D(), second, layers.MaxPooling2D()]
    model = layerclock.instrument(keras.Sequential([keras.Input((28, 28, 8)), *stack]), fused=fused)
    step = as_step(model, "xla")
    for _ in range(4):
        step(tf.ones((8, 28, 28, 8)))
    profile = layerclock.report(model)
    assert (profile.fused, profile.warmup) == (bool(fused), 2 if fused is None else 1)
    assert ("b" in profile["a"].fused_with) == bool(fused)
    assert ("~" in str(profile), "XLA (not fused" in str(profile)) == (bool(fused), not fused)


@needs_hook
def test_several_steps_in_one_execution_are_fused_and_a_new_shape_is_warm_up():
    def run(prepare):
        model = prepare(nested_model("xla", steps_per_execution=2))
        return fit(model, batch_size=3, epochs=2).history, model.get_weights()

    (model,) = same_as_twin(run, exact=True)
    profile = layerclock.report(model)
    assert (profile.fused, steps(profile)) == (True, 6)
    assert profile.warmup >= 2
    assert_timed(profile, *NESTED_PATHS)


def test_other_programs_are_not_read(monkeypatch):
    fit(model := layerclock.instrument(nested_model("xla")))
    before = compiler_hook.compilations
    assert compiled_program(partial(nested_model("xla").train_on_batch, X, Y)).markers == 0
    assert (compiler_hook.compilations, steps(layerclock.report(model))) == (before, 4)


def _invalid(*arguments, mark=marking.mark):
    module, findings = mark(*arguments)
    return module.replace(b"custom-call", b"custom-cell"), findings


@needs_hook
@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, _invalid])
def test_after_a_fault_in_the_pass_the_markers_go_in_before_fusion(monkeypatch, complaints, fault):
    monkeypatch.setattr(marking, "mark", fault)

    def run(prepare):
        model = prepare(nested_model("xla", steps_per_execution=2), fused=True)
        return fit(model, epochs=2).history, model.get_weights()

    (model,) = same_as_twin(run)
    assert not layerclock.report(model).fused
    assert_timed(layerclock.report(model), *NESTED_PATHS)
    assert "Despite fused=True" in complaints.pop()


@needs_hook
def test_ctrl_c_in_the_pass_reaches_the_user(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = layerclock.instrument(nested_model("xla"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(marking, "mark", interrupt)
        fit(model)
    fit(model)
    assert_timed(layerclock.report(model), *NESTED_PATHS)


def test_without_the_hook_fused_is_refused_in_words(monkeypatch, complaints):
    monkeypatch.setattr(compiler_hook, "is_available", lambda: False)
    fit(model := layerclock.instrument(nested_model("xla"), fused=True))
    assert not layerclock.report(model).fused
    assert "TensorFlow 2.22" in complaints.pop()


def test_fused_takes_only_three_values():
    with pytest.raises(TypeError, match="True, False or None, not 'yes'"):
        layerclock.instrument(nested_model(), fused="yes")
