"""Find the layer that makes training slow, forward or backward.

>>> model = layerclock.instrument(model)
>>> model.fit(x, y)
>>> print(layerclock.report(model))
"""

import importlib
from typing import TYPE_CHECKING, Any

from layerclock._api import callback_class as _callback_class
from layerclock._api import (
    compare,
    instrument,
    mark,
    merge,
    profiling,
    region,
    remove,
    report,
    reset,
    step,
)
from layerclock._errors import LayerclockError, UnknownNameError
from layerclock._export.loading import load
from layerclock._model.comparison import Change, Comparison
from layerclock._model.lifecycle import Lifecycle
from layerclock._model.ops import Ops
from layerclock._model.profile import Event, Phases, Profile, Row, Timing
from layerclock._model.sweep import Sweep
from layerclock._probes import ops, sweep, time_layer

if TYPE_CHECKING:
    from layerclock._frameworks.keras.callback import Callback as Callback

# `Callback` is left out, so that `import *` works without Keras.
__all__ = [
    "Change",
    "Comparison",
    "Event",
    "LayerclockError",
    "Lifecycle",
    "Ops",
    "Phases",
    "Profile",
    "Row",
    "Sweep",
    "Timing",
    "UnknownNameError",
    "compare",
    "instrument",
    "load",
    "mark",
    "merge",
    "ops",
    "profiling",
    "region",
    "remove",
    "report",
    "reset",
    "step",
    "sweep",
    "time_layer",
]


def __getattr__(name: str) -> Any:
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    if name != "Callback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _callback_class()
