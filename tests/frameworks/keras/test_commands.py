"""`layerclock run` and `layerclock model`."""

import pstats
import subprocess
import sys

import keras
import pytest

import layerclock
from layerclock._cli.main import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SCRIPT = """
import os, sys
assert "tensorflow" not in sys.modules
import neighbour, keras, numpy as np, tensorflow as tf

def model(name):
    inner = keras.Sequential([keras.layers.Dense(2, name="dense")], name="inner")
    made = keras.Sequential([keras.Input((2,)), inner], name=name)
    made.compile("sgd", "mse")
    return made

def load_batch():
    return np.ones((8, 2), "float32")

x = load_batch()
model("fitted").fit(x, x, batch_size=2, verbose=0)
model("idle").predict(x, verbose=0)
own = model("own")

@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(own(x))
    return tape.gradient(loss, own.trainable_weights)

for _ in range(3):
    step()
print(__name__, sys.argv[1:])
os.chdir("/")
sys.exit(7)
"""


def command(*arguments, cwd):
    line = [sys.executable, "-m", "layerclock", *arguments]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=200)


def test_run_times_what_a_script_trains_and_keeps_its_arguments_and_status(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    (tmp_path / "code/neighbour.py").touch()
    arguments = ["-o", "p.json", "--cprofile", "code/train.py", "-o", "--cprofile", "a b"]
    result = command("run", *arguments, cwd=tmp_path)
    assert result.returncode == 7, result.stderr
    assert "__main__ ['-o', '--cprofile', 'a b']" in result.stdout
    assert result.stdout.count("Median step") == 2
    profiles = [layerclock.load(name) for name in ("p.json", "p-2.json")]
    assert [(p.model, p["inner/dense"].backward.count) for p in profiles] == [
        ("fitted", 3),
        ("own", 2),
    ]
    assert "load_batch" in {name for *_, name in pstats.Stats("train.cprofile.prof").stats}


def test_run_shows_a_scripts_error_as_python_does(tmp_path):
    (tmp_path / "bad.py").write_text("1 / 0")
    result = command("run", "bad.py", cwd=tmp_path)
    assert result.returncode == 1
    assert 'Traceback (most recent call last):\n  File "bad.py"' in result.stderr
    assert "ran no Keras or PyTorch model" in result.stderr


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_model_with_several_inputs_and_outputs(mode):
    inputs = {
        "ids": keras.Input((5,), dtype="int32", name="ids"),
        "numbers": keras.Input((3,), name="numbers"),
    }
    words = keras.layers.Embedding(7, 2, name="words")(inputs["ids"])
    keras.Model(inputs, [words, keras.layers.Dense(1)(inputs["numbers"])]).save("m.keras")
    line = f"model m.keras --steps 4 --batch-size 6 --mode {mode} --execution xla -o m.json"
    assert main(line.split()) == 0
    profile = layerclock.load("m.json")
    assert (profile.mode, profile.execution, profile.batch_shape) == (mode, "xla", (6, 5))
    assert profile["words"].forward.count == 4


def test_model_asks_for_a_size_that_it_does_not_know(capsys):
    keras.Sequential([keras.Input((None, 2)), keras.layers.Conv1D(2, 3)]).save("m.keras")
    assert main(["model", "m.keras"]) == 2
    assert "Give --input-shape" in capsys.readouterr().err
    assert main(["model", "m.keras", "--input-shape", "9,2", "--steps", "2"]) == 0
    assert "batch 32×9×2" in capsys.readouterr().out


def test_model_runs_no_code_from_the_file(capsys):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x)]).save("m.keras")
    assert main(["model", "m.keras"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "cannot be loaded in safe mode" in message


ENDLESS = """
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
x = np.ones((2, 2), "float32")
ready = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, flush=True))
data = tf.data.Dataset.from_tensors((x, x)).repeat()
model.fit(data, steps_per_epoch=5, epochs=10**6, verbose=0, callbacks=[ready])
"""


def test_run_keeps_its_file_current_and_reports_on_sigterm(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    line = [sys.executable, "-m", "layerclock", "run", "-o", "p.json", "train.py"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        while not (tmp_path / "p.json").exists() and child.stdout.readline():
            pass
        early = layerclock.load("p.json")
        child.terminate()
        assert "Slowest: " in child.communicate(timeout=100)[0]
    assert child.returncode == 143
    assert layerclock.load("p.json")._run.steps >= max(early._run.steps, 5)


def test_run_stops_after_some_steps_of_a_script_that_only_predicts(tmp_path):
    script = ENDLESS.partition("model.fit")[0] + "model.predict(data, steps=10**9, verbose=0)"
    (tmp_path / "serve.py").write_text(script)
    result = command("run", "--steps", "12", "-o", "p.json", "serve.py", cwd=tmp_path)
    profile = layerclock.load("p.json")
    assert (result.returncode, profile.mode, profile.step.count) == (0, "predict", 12)
