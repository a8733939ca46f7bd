"""What layerclock needs of a framework. All public functions and commands go through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

from layerclock._export.rank_files import Rank
from layerclock._microbench.runner import LayerRunner
from layerclock._model.ops import Ops
from layerclock._model.profile import Profile
from layerclock._model.records import Execution, Mode
from layerclock._runtime.registry import Registry
from layerclock._runtime.scopes import Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

WriteScalars: TypeAlias = Callable[[Mapping[str, float], int], None]  # and the step

FAILED = "FAILED: "  # starts a line of `diagnose` that fails the command


class Framework(Protocol):
    """Subclass it. The first four methods are needed, and the rest have defaults."""

    sessions: Registry[Any]

    def instrument(self, model: Any, selection: Selection) -> Session: ...
    def report(self, model: Any, mode: Mode | None) -> Profile: ...
    def reset(self, model: Any) -> None: ...
    def remove(self, model: Any) -> None: ...

    def find_libraries(self) -> None:
        """Take in what the user has imported on top of the framework since the last call."""
        return

    def enter(self, scope: Scope) -> AbstractContextManager[object]:
        """The user's own step or region, for the models of this framework.

        After Ctrl-C it may be left without having been entered, or be left twice.
        """
        return nullcontext()

    def mark(self, x: Any, name: str) -> Any:
        return x

    def records_gradients(self) -> bool:
        """Whether a model that is called now is being trained, as far as that can be told."""
        return False

    def rank(self) -> Rank | None:
        """That of this process, if it is one of several that train together."""
        return Rank.from_environment()

    def build(self) -> str | None:
        """For `layerclock build`: compile what this release needs, and say where that is."""
        return None

    def diagnose(self) -> Iterator[tuple[str, str]]:
        """Labelled lines for `layerclock doctor`."""
        return iter(())

    def ops(
        self, model: Any, x: Any, y: Any, layer: Any, training: bool, execution: Execution | None
    ) -> Ops:
        raise _unsupported("ops")

    def layer_runner(self, purpose: str) -> LayerRunner:
        raise _unsupported(purpose)

    def open_summaries(self, folder: str) -> WriteScalars:
        raise _unsupported("log_dir")


def _unsupported(purpose: str) -> TypeError:
    return TypeError(f"{purpose} does not work on this kind of model. Use instrument and report.")
