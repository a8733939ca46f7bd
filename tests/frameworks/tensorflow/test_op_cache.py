"""Choosing and compiling the marker op, with a stand-in compiler."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerclock import LayerclockError
from layerclock._cli.main import main
from layerclock._frameworks.tensorflow.op import op_cache, op_recipe

COMPILER = """
import os, pathlib, sys, time
folder = pathlib.Path(__file__).parent
with open(folder / "calls", "a") as calls:
    calls.write("x")
pathlib.Path(sys.argv[-1]).write_text("half")
time.sleep(0.1)
if (folder / "broken").exists():
    sys.exit("marker_op.cc:1: error: no such header")
pathlib.Path(sys.argv[-1]).write_text("whole")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, complaints):
    """The package's op is for another TensorFlow."""
    (tmp_path / "compiler.py").write_text(COMPILER)
    (tmp_path / "calls").touch()
    (tmp_path / op_recipe.LIBRARY).touch()
    (tmp_path / op_recipe.FACTS).write_text(json.dumps(op_recipe.facts() | {"tensorflow": "2.3.0"}))
    monkeypatch.setattr(op_cache, "PACKAGE", tmp_path)
    monkeypatch.setenv("LAYERCLOCK_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setenv("CXX", f"{sys.executable} {tmp_path / 'compiler.py'}")
    yield tmp_path
    complaints.clear()


def compilations(folder):
    return len((folder / "calls").read_text())


@pytest.mark.parametrize("fact", [None, "tensorflow", "commit", "cxx11_abi", "cuda", "sizes"])
def test_the_packages_op_is_used_only_if_every_fact_agrees(folder, fact):
    facts = op_recipe.facts()
    (folder / op_recipe.FACTS).write_text(json.dumps(facts | ({fact: "other"} if fact else {})))
    assert op_cache.existing() == (None if fact else folder / op_recipe.LIBRARY)


def test_workers_that_start_at_once_compile_once(folder, complaints):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: op_cache.obtain(), range(4)))
    assert (path.read_text(), compilations(folder)) == ("whole", 1)
    assert sum("compiled for TensorFlow 2.3.0" in message for message in complaints) == 1


def test_what_an_interrupted_build_leaves_is_never_loaded(folder):
    path = op_cache.obtain()
    path.write_text("who")
    (draft := path.with_name("draft-killed")).mkdir()
    (draft / op_recipe.LIBRARY).write_text("half")
    assert op_cache.obtain().read_text() == "whole"
    assert (compilations(folder), draft.exists()) == (2, False)


def test_new_sources_get_a_new_op(folder, monkeypatch):
    first = op_cache.obtain()
    monkeypatch.setattr(op_cache, "SOURCES", shutil.copytree(op_cache.SOURCES, folder / "sources"))
    assert op_cache.obtain() == first
    (folder / "sources/recorder/recorder_api.h").write_text("changed")
    assert op_cache.obtain() != first


def test_a_failed_build_names_its_cause_and_can_be_tried_again(folder):
    (folder / "broken").touch()
    with pytest.raises(LayerclockError, match=r"error: no such header.*build\.log"):
        op_cache.obtain()
    (folder / "broken").unlink()
    assert op_cache.obtain().read_text() == "whole"


def test_without_a_compiler_the_error_says_what_to_install(folder, monkeypatch, capsys):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(folder))
    assert (main(["build"]), main(["doctor"])) == (2, 1)
    assert all("apt install g++" in text for text in capsys.readouterr())


def test_a_cache_that_cannot_be_written_to_stops_only_the_build_command(folder, monkeypatch):
    monkeypatch.setenv("LAYERCLOCK_CACHE", str(folder / "calls" / "cache"))
    assert op_cache.obtain().read_text() == "whole"
    with pytest.raises(LayerclockError, match="Set LAYERCLOCK_CACHE"):
        op_cache.obtain(must_keep=True)
