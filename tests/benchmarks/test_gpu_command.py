"""`benchmarks/gpu.py` fails when it should, and one part's failure leaves the others alone."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

PARTS = """
import os, time

def passes(check):
    check.save("figure", {"seconds": 1})
    print("it ran")

def finds_a_problem(check):
    check.save("figure", {}, "too slow")

def crashes(check):
    check.save("before the crash", {})
    os.abort()

def hangs(check):
    time.sleep(600)

def has_no_gpu(check):
    check.runs_on("Framework", None)
"""


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def run(benchmark_module, tmp_path, monkeypatch):
    gpu = benchmark_module("gpu")
    (tmp_path / "made_up_parts").mkdir()
    (tmp_path / "made_up_parts/parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(*names):
        runner = gpu.Runner(tmp_path / "out", tmp_path, rehearse=False)
        for name in names:
            part = gpu.Part("", f"parts:{name}", seconds=1 if name == "hangs" else 60)
            runner.run(name, part, "made_up_parts")
        return runner.summarise(), json.loads((tmp_path / "out/gpu.json").read_text())["parts"]

    return run


def test_every_part_runs_and_is_saved_whatever_the_others_do(run, tmp_path):
    passed, parts = run("hangs", "crashes", "finds_a_problem", "passes")
    assert not passed
    assert {name: part["problems"] for name, part in parts.items()} == {
        "hangs": ["it was stopped after 1 s"],
        "crashes": ["it ended with status -6"],
        "finds_a_problem": ["figure: too slow"],
        "passes": [],
    }
    assert parts["crashes"]["findings"][0]["title"] == "before the crash"
    assert parts["passes"]["findings"][0]["figures"] == {"seconds": 1}
    assert "it ran" in (tmp_path / "out/gpu.txt").read_text()


def test_it_does_not_pass_without_a_gpu(run, capsys):
    assert not run("has_no_gpu")[0]
    assert "add --rehearse" in capsys.readouterr().out
    assert run("has_no_gpu", "passes")[0]


def problems_of(judge):
    problems = []
    judge(SimpleNamespace(rehearse=False, save=lambda _, __, problem: problems.append(problem)))
    return problems


@pytest.mark.parametrize(
    ("measured", "problem"), [(10.1, None), (9.7, "worst error 3.00% (limit 2%)")]
)
def test_planted_costs_have_a_limit(benchmark_module, measured, problem):
    planted = benchmark_module("gpu_parts.planted")
    figures = {"a": (10, measured), "b": (5, 5.0)}
    assert problems_of(lambda check: planted.judge(check, "", figures)) == [problem]


@pytest.mark.parametrize(
    ("untouched", "instrumented", "problem"),
    [
        (0.01, 0.02, None),
        (0.01, 0.34, "synchronisation was added"),
        (0.99, 0.99, "cannot tell, as the untouched steps wait too"),
    ],
)
def test_an_added_wait_is_found(benchmark_module, monkeypatch, untouched, instrumented, problem):
    planted = benchmark_module("gpu_parts.planted")
    monkeypatch.setattr(planted, "host_share", lambda _, wait=None: 1 if wait else instrumented)
    multiplier = SimpleNamespace(wait=print)
    found = problems_of(lambda check: planted.check_waiting(check, "", multiplier, untouched))
    assert found == [problem]
