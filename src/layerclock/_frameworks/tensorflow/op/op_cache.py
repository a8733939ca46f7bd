"""Find a marker op that fits the running TensorFlow, compiling one if there is none."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerclock._frameworks.building import PACKAGE, SOURCES, Library
from layerclock._frameworks.tensorflow.op import op_recipe


def existing() -> Path | None:
    """The op that came with layerclock, or else a whole one in the cache. Loads nothing."""
    if _shipped_facts() == op_recipe.facts() and (PACKAGE / op_recipe.LIBRARY).exists():
        return PACKAGE / op_recipe.LIBRARY
    return _library().cached()


def obtain(must_keep: bool = False) -> Path:
    return existing() or _library().obtain(must_keep)


def describe(facts: Mapping[str, Any]) -> str:
    return f"TensorFlow {facts['tensorflow']} ({'CUDA' if facts.get('cuda') else 'CPU'} build)"


def _shipped_facts() -> Any:
    try:
        return json.loads((PACKAGE / op_recipe.FACTS).read_text())
    except (OSError, ValueError):
        return None


def _mismatch() -> str:
    shipped, running = _shipped_facts(), describe(op_recipe.facts())
    if shipped is None:
        return f"This install of layerclock has no marker op for {running}"
    other = "another build of it" if describe(shipped) == running else describe(shipped)
    return f"This is {running}, and layerclock's marker op was compiled for {other}"


def _library() -> Library:
    return Library(
        name="marker op",
        release=f"tensorflow-{op_recipe.facts()['tensorflow']}",
        facts=op_recipe.facts(),
        inputs=(*sorted(SOURCES.glob("*/*")), Path(op_recipe.__file__)),
        command=lambda compiler, output: op_recipe.command(compiler, SOURCES, output),
        lack=_mismatch(),
        duration="a minute or two",
        needs="C++17, 2 GB of memory and TensorFlow's headers",
    )
