"""The exceptions that layerclock raises, and how their messages suggest names."""

from __future__ import annotations

import difflib
import importlib
import logging
import re
from collections.abc import Sequence
from typing import Any

# What goes wrong during training is logged, not warned: a warning filter could turn it into an
# exception and end the run.
log = logging.getLogger("layerclock")


class LayerclockError(RuntimeError):
    """layerclock cannot do what was asked. The message says why, and what to do."""


class UnknownNameError(LayerclockError, KeyError):
    """A name, path or pattern does not pick out what it should."""

    __str__ = RuntimeError.__str__  # KeyError would print the message in quotes


def unsupported_versions(library: str, cause: Exception) -> LayerclockError:
    return LayerclockError(
        f"layerclock cannot hook into this {library}: a private name that it needs has "
        f"gone ({cause!r}). Install the releases in its docs/install.md, or a newer layerclock."
    )


def gist(error: BaseException) -> str:
    """A framework's message as one short line, without its colours or its list of arguments."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
    text = re.sub(r"(?s)\Ain user code:.*\n\n    (\w+: )?", "", text.strip())
    return " ".join(text.split())[:300]


def optional_import(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LayerclockError(f"{purpose} needs {module}. Run: pip install {module}") from error


def suggest(wanted: str, paths: Sequence[str]) -> str:
    """A sentence that lists the layer paths nearest to `wanted`."""
    if not paths:
        return "There are no layers to choose from."

    def likeness(path: str) -> float:
        forms = (path, path.rpartition("/")[2])
        return max(difflib.SequenceMatcher(None, wanted, form).ratio() for form in forms)

    nearest = sorted(paths, key=likeness, reverse=True)[:5]
    return f"The nearest are {', '.join(map(repr, nearest))}."
