"""What is particular to Keras on PyTorch. `keras_backends/` has the rest."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
from keras import layers
from keras_models import STACK_PATHS, X, Y, compiled, fit, paths, phases, stack, steps, values
from torch.utils.data import DataLoader, TensorDataset

import layerclock
from layerclock._cli.main import main
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.torch import hooks
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread

ALL_PHASES = {"data", "forward", "loss", "backward", "optimizer", "metrics"}


def loader():
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)


def charged(model):
    """The phase and the innermost row that pay now."""
    session = sessions[id(model)]
    if (at := thread.tracker.positions.get(session.replicas[0])) is None or at.owner is None:
        return None
    payer, names = at.attribution.payer, session.tree.timed_paths()
    return " ".join([payer.phase, *(names[each] for each in payer.layers[-1:])])


# Rows


def test_a_module_in_a_keras_model():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.own = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
            self.head = layers.Dense(1, name="head")

        def call(self, x):
            return self.head(self.own(x))

    fit(model := layerclock.instrument(compiled(Model())))
    profile, wrapper = layerclock.report(model), "torch_module_wrapper"
    assert [(row.path, row.params, row.calls, row.backward.count) for row in profile] == [
        (wrapper, 10, 1, 3),
        (f"{wrapper}/module", 10, 1, 3),
        (f"{wrapper}/module/0", 10, 1, 3),
        (f"{wrapper}/module/1", 0, 1, 3),
        ("head", 3, 1, 3),
    ]


def test_a_keras_layer_in_a_module():
    model = torch.nn.Sequential(torch.nn.Sequential(stack().get_layer("block")), layers.Dense(1))
    layerclock.instrument(model)
    for _ in range(3):
        model(torch.tensor(X)).sum().backward()
    profile = layerclock.report(model)
    assert paths(profile) == ["0", "0/0", "0/0/inner", "0/0/drop", "0/0/norm", "1"]
    assert [(row.params, row.calls, row.backward.count) for row in profile.layers[::5]] == [
        (36, 1, 2),
        (5, 1, 2),
    ]


def test_a_layer_pays_for_its_regularizer_and_the_loss_for_its_own_work():
    seen = {}

    def noting(name):
        return lambda *args: (seen.update({name: charged(model)}), args[-1].square().mean())[1]

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            seen["fetch"] = charged(model)
            return X[index], Y[index]

    class Watcher(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            seen["callback"] = charged(model)

    model = keras.Sequential([layers.Dense(1, name="a", activity_regularizer=noting("penalty"))])
    model.compile("sgd", noting("loss"), metrics=[noting("metric")])
    layerclock.instrument(model).fit(DataLoader(Data(), 2), verbose=0, callbacks=[Watcher()])
    assert seen == {
        "fetch": "data",
        "callback": None,
        "penalty": "forward a",
        "loss": "loss",
        "metric": "metrics",
    }


def test_later_steps_repeat_their_calls_without_python(monkeypatch):
    inputs = keras.Input((4,))
    model = layerclock.instrument(compiled(keras.Model(inputs, stack()(inputs) * 2)))
    fit(model)
    followed, follow = [], hooks.follow
    monkeypatch.setattr(hooks, "follow", lambda *args: (followed.append(args[1]), follow(*args))[1])
    fit(model)
    assert followed == [model] * 4


# Steps


@pytest.mark.parametrize("every", [1, 3])
def test_the_fetch_joins_its_step(every):
    fit(model := layerclock.instrument(stack(), every=every), 3, validation_data=(X, Y))
    for mode in ("train", "test"):
        profile = layerclock.report(model, mode)
        assert (profile.phases.data.count, profile.notes) == (profile.step.count, ())
        parts = (timing.total for timing in profile.phases.values() if timing)
        assert sum(parts) == pytest.approx(profile.step.total)


def test_a_last_call_with_fewer_steps():
    fit(twin := stack(steps_per_execution=3), 3)
    fit(model := layerclock.instrument(stack(steps_per_execution=3), every=2), 3)
    assert layerclock.report(model)._run.steps == 12
    np.testing.assert_equal(values(model), values(twin))


def test_an_exception_in_a_step_leaves_it_out():
    def loss(y, prediction):
        calls.append(None)
        return (y - prediction) * (1 / (len(calls) != 7))

    model, calls = layerclock.instrument(stack()), []
    model.compile("sgd", loss, steps_per_execution=2)
    model.train_on_batch(X[:4], Y[:4])
    calls[:] = [None] * 3
    with pytest.raises(ZeroDivisionError):
        fit(model)
    fit(model)
    assert steps(layerclock.report(model)) == 1 + 3 + 4


def own_loop(model, optimizer):
    loss, metric = keras.losses.MeanSquaredError(), keras.metrics.MeanAbsoluteError()
    for x, y in loader():
        model.zero_grad()
        loss(y, output := model(x, training=True)).backward()
        metric.update_state(y, output.detach())
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.step()
            continue
        with torch.no_grad():
            weights = model.trainable_weights
            optimizer.apply_gradients(zip([w.value.grad for w in weights], weights, strict=True))


@pytest.mark.parametrize("is_keras", [True, False])
def test_a_loop_of_ones_own_has_whole_steps_even_after_fit(is_keras):
    fit(model := layerclock.instrument(stack()))
    optimizer = keras.optimizers.SGD() if is_keras else torch.optim.SGD(model.parameters(), 0.01)
    own_loop(model, optimizer)
    layerclock.reset(model)
    own_loop(model, optimizer)
    profile = layerclock.report(model)
    assert (profile.step_kind, steps(profile), phases(profile)) == ("loop", 4, ALL_PHASES)
    assert (paths(profile), profile["norm"].backward.count) == (STACK_PATHS, profile.step.count)


def test_a_keras_optimizer_ends_the_steps_of_its_own_model_only():
    trained, other = (layerclock.instrument(stack()) for _ in range(2))
    own_loop(trained, keras.optimizers.SGD())
    assert [sessions[id(each)].follows_updates for each in (trained, other)] == [True, False]


def test_a_numpy_batch_gives_its_shape():
    (model := layerclock.instrument(stack()))(X)
    assert layerclock.report(model).batch_shape == X.shape


def test_under_torch_compile_a_step_is_timed_as_a_whole():
    def run(prepare):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, name="dense")])
        model.compile("sgd", "mse", jit_compile=True)
        fit(prepare(model), 2)
        return model

    twin, model = run(lambda same: same), run(layerclock.instrument)
    np.testing.assert_equal(values(model), values(twin))
    profile = layerclock.report(model)
    assert (profile.execution, steps(profile), phases(profile)) == ("inductor", 8, {"data"})
    assert profile["dense"].forward is None and "timed as a whole" in profile["dense"].note
    assert "jit_compile=False" in profile.notes[-1]

    model.compile("sgd", "mse", jit_compile=False)
    fit(model, 3)
    profile = layerclock.report(model)
    assert (profile.execution, profile["dense"].note) == ("eager", None)


# Tools


def test_ops_uses_the_compiled_loss_and_leaves_the_model_as_it_was():
    before = values(model := stack())
    listing = layerclock.ops(model, X, Y, layer="head")
    assert "aten::" in str(listing) and "stand-in" not in str(listing)
    assert "as there is no y" in " ".join(str(layerclock.ops(model, X)).split())
    np.testing.assert_equal(values(model), before)
    assert all(each.value.grad is None for each in model.weights)
    with pytest.raises(TypeError, match="Pass one batch"):
        layerclock.ops(model, loader())


def test_what_pytorch_cannot_do_is_refused(tmp_path, capsys, monkeypatch):
    with pytest.raises(ValueError, match="execution must be 'eager'"):
        layerclock.time_layer(layers.Dense(2), (2, 3), execution="xla")
    stack().save(tmp_path / "m.keras")
    assert main(["model", f"{tmp_path}/m.keras", "--execution", "xla"]) == 2
    assert "has no execution 'xla'" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(layerclock.LayerclockError, match="pip install tensorboard"):
        fit(stack(), callbacks=[layerclock.Callback(log_dir=tmp_path)])


def test_doctor_tests_keras(capsys, monkeypatch):
    monkeypatch.setattr(self_test, "_PATHS", ["heavy"])  # the slowest is a matter of real times
    assert main(["doctor"]) == 0
    assert "passed: keras, eager\n" in capsys.readouterr().out


SCRIPT = """
import keras, torch

class Wrapping(keras.Model):
    def __init__(self):
        super().__init__(name="wrapping")
        self.linear = torch.nn.Linear(2, 2)

    def call(self, x):
        return self.linear(x)

def train(model):
    for _ in range(3):
        model(torch.ones(2, 2)).sum().backward()

models = [Wrapping()]
keras.layers.Dense(2)(torch.ones(2, 2))
train(models[0])
models.append(torch.nn.Sequential(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])))
train(models[1])

models.append(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)], name="compiled"))
train(torch.compile(models[2], backend="eager", fullgraph=True))
"""


def test_run_finds_each_outermost_model_of_either_kind(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "layerclock", "run", "-o", "p.json", "train.py"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.count("Median step")) == (0, 3), result.stderr
    profiles = [layerclock.load(tmp_path / name) for name in ("p.json", "p-2.json", "p-3.json")]
    assert [each.model for each in profiles] == ["wrapping", "Sequential", "compiled"]
    assert set(map(steps, profiles)) == {3}


# Costs


@pytest.mark.parametrize(("optimizer", "is_estimate"), [("adam", True), ("lamb", False)])
def test_costs_of_a_fit(optimizer, is_estimate):
    def trained(prepare):
        (model := stack()).compile(optimizer, "mse")
        fit(prepare(model), validation_data=(X, Y), validation_batch_size=8)
        return model

    model = trained(lambda model: layerclock.instrument(model, costs=True))
    np.testing.assert_equal(values(model), values(trained(lambda model: model)))
    profile, product = layerclock.report(model), 2 * 4 * 4 * 4
    row = profile["block/inner"]
    assert (row.forward_flops, row.backward_flops) == (product, 2 * product)
    assert profile["block"].forward_flops == product
    assert (bool(row.optimizer._estimated), profile.step.count) == (is_estimate, 3)
    assert layerclock.report(model, "test")["block/inner"].forward_flops == 2 * product


def test_the_state_of_an_optimizer_in_a_loop_of_ones_own():
    model, optimizer = layerclock.instrument(stack(), costs=True), keras.optimizers.Adam()
    model(X, training=True).sum().backward()
    weights = model.trainable_weights
    with torch.no_grad():
        optimizer.apply([each.value.grad for each in weights], weights)
    assert layerclock.report(model)["first"]._memory.optimizer == 2 * 80


def test_ops_lists_the_optimizer_and_leaves_it_as_it_was():
    fit(model := stack())
    before = values(model)
    listed = layerclock.ops(model, X, Y, layer="optimizer")
    assert "aten::_foreach_sqrt" in [op.type for op in listed["optimizer"].forward.ops]
    np.testing.assert_equal(values(model), before)
