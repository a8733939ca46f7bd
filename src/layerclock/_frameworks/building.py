"""Compile a library against the user's own build of a framework, once, and keep it in a cache."""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerclock import _core
from layerclock._errors import LayerclockError, log
from layerclock._runtime.roofline import cache_folder

PACKAGE = Path(_core.__file__).parent
SOURCES = PACKAGE / "_op_sources"


def unloadable(path: Path, error: Exception) -> LayerclockError:
    return LayerclockError(
        f"{str(path)!r} cannot be loaded ({error}). Delete it, and run `layerclock build`."
    )


@dataclass(frozen=True)
class Library:
    name: str  # such as "marker op"
    release: str  # such as "tensorflow-2.22.0"
    facts: Mapping[str, Any]  # what tells one build of the framework from another
    inputs: Sequence[Path]  # the sources, and the file with the command
    command: Callable[[list[str], Path], list[str]]  # from the compiler and the output
    lack: str  # a sentence on why it must be compiled, without its full stop
    duration: str
    needs: str

    def cached(self) -> Path | None:
        """A whole one, if the cache has it. Loads nothing."""
        with suppress(OSError):
            return next((x for x in self._folder.glob("*.so") if x.name == self._name_of(x)), None)
        return None

    def obtain(self, must_keep: bool = False) -> Path:
        """Without `must_keep`, a cache that cannot be written to costs a compilation each run."""
        if found := self.cached():
            return found
        compiler, folder = self._compiler(), self._folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._alone_in(folder):
                return self.cached() or self._compile(compiler, folder)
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
        return self._compile(compiler, folder)

    @property
    def _folder(self) -> Path:
        """One for each build of the framework and each state of the sources."""
        digest = hashlib.sha256(json.dumps(self.facts).encode())
        for path in self.inputs:
            digest.update(path.read_bytes())
        return cache_folder() / f"{self.release}-{digest.hexdigest()[:16]}"

    def _name_of(self, library: Path) -> str:
        """It holds a digest, since loading a damaged library can crash."""
        digest = hashlib.sha256(library.read_bytes()).hexdigest()
        return f"lib{self.name.replace(' ', '_')}-{digest[:16]}.so"

    def _compiler(self) -> list[str]:
        chosen = shlex.split(os.environ.get("CXX", ""))
        for candidate in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
            if shutil.which(candidate[0]):
                return candidate
        lack = f"CXX={chosen[0]!r} was not found" if chosen else "there is no C++ compiler"
        raise LayerclockError(
            f"{self.lack}. It must be compiled once, but {lack}. Install one for C++17, as with "
            "`apt install g++` or `dnf install gcc-c++`, and then run `layerclock build`."
        )

    @contextmanager
    def _alone_in(self, folder: Path) -> Iterator[None]:
        """The lock goes with its process. Without one, workers only compile side by side."""
        with open(folder / "lock", "a") as lock:
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    log.warning(
                        "layerclock: waiting for another process to compile the %s.", self.name
                    )
                    fcntl.flock(lock, fcntl.LOCK_EX)
                for abandoned in folder.glob("draft-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            yield

    def _compile(self, compiler: list[str], folder: Path) -> Path:
        with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as drafts:
            log.warning(
                "layerclock: %s. Compiling one into %r, which takes %s and is done once.",
                self.lack,
                str(folder),
                self.duration,
            )
            command = self.command(compiler, draft := Path(drafts, "draft.so"))
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode or not draft.exists():
                report = folder / "build.log"
                report.write_text(f"{shlex.join(command)}\n\n{result.stdout}{result.stderr}")
                lines = (x for x in result.stderr.splitlines() if re.search("error|undefined", x))
                cause = next(lines, f"exit status {result.returncode}")[-200:]
                raise LayerclockError(
                    f"The {self.name} did not compile for {self.release}: {cause}. It needs "
                    f"{self.needs}. CXX names another compiler, and {str(report)!r} has the whole "
                    "output."
                )
            return draft.replace(folder / self._name_of(draft))
