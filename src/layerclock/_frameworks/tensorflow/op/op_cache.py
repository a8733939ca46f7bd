"""Find a marker op that fits the running TensorFlow, compiling one if there is none."""

from __future__ import annotations

import atexit
import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from layerclock import _core
from layerclock._errors import LayerclockError, log
from layerclock._frameworks.tensorflow.op import op_recipe

PACKAGE = Path(_core.__file__).parent
SOURCES = PACKAGE / "_op_sources"


def existing() -> Path | None:
    """The op that came with layerclock, or else a whole one in the cache. Loads nothing."""
    if _shipped_facts() == op_recipe.facts() and (PACKAGE / op_recipe.LIBRARY).exists():
        return PACKAGE / op_recipe.LIBRARY
    with suppress(OSError):
        return next((path for path in _folder().glob("*.so") if path.name == _name_of(path)), None)
    return None


def obtain(must_keep: bool = False) -> Path:
    """Without `must_keep`, a cache that cannot be written to costs a compilation in each run."""
    if found := existing():
        return found
    compiler, folder = _compiler(), _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _alone_in(folder):
            return existing() or _compile(compiler, folder)
    except OSError as error:
        problem = (
            f"The cache {str(folder)!r} cannot be written to: {error.strerror}. "
            "Set LAYERCLOCK_CACHE to a folder that can."
        )
    if must_keep:
        raise LayerclockError(problem)
    log.warning("layerclock: %s", problem)
    folder = Path(tempfile.mkdtemp(prefix="layerclock-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return _compile(compiler, folder)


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


def _folder() -> Path:
    """One for each build of TensorFlow and each state of the sources."""
    facts = op_recipe.facts()
    digest = hashlib.sha256(json.dumps(facts).encode())
    for path in (*sorted(SOURCES.glob("*/*")), Path(op_recipe.__file__)):
        digest.update(path.read_bytes())
    general = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("LAYERCLOCK_CACHE") or Path(general, "layerclock")).absolute()
    return cache / f"tensorflow-{facts['tensorflow']}-{digest.hexdigest()[:16]}"


def _name_of(library: Path) -> str:
    """It holds a digest, since loading a damaged library can crash."""
    return f"libmarker_op-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for candidate in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(candidate[0]):
            return candidate
    lack = f"CXX={chosen[0]!r} was not found" if chosen else "there is no C++ compiler"
    raise LayerclockError(
        f"{_mismatch()}. It must be compiled once, but {lack}. Install one for C++17, as with "
        "`apt install g++` or `dnf install gcc-c++`, and then run `layerclock build`."
    )


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock goes with its process. Without one, workers only compile side by side."""
    with open(folder / "lock", "a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.warning("layerclock: waiting for another process to compile the marker op.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.glob("draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _compile(compiler: list[str], folder: Path) -> Path:
    with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as drafts:
        log.warning(
            "layerclock: %s. Compiling one into %r, which takes a minute or two and is done once.",
            _mismatch(),
            str(folder),
        )
        draft = Path(drafts, op_recipe.LIBRARY)
        command = op_recipe.command(compiler, SOURCES, draft)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or not draft.exists():
            report = folder / "build.log"
            report.write_text(f"{shlex.join(command)}\n\n{result.stdout}{result.stderr}")
            lines = (
                line for line in result.stderr.splitlines() if re.search("error|undefined", line)
            )
            cause = next(lines, f"exit status {result.returncode}")[-200:]
            raise LayerclockError(
                f"The marker op did not compile for {describe(op_recipe.facts())}: {cause}. It "
                "needs C++17, 2 GB of memory and TensorFlow's headers. CXX names another "
                f"compiler, and {str(report)!r} has the whole output."
            )
        return draft.replace(folder / _name_of(draft))
