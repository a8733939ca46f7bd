"""Find the layer that makes training slow, forward or backward.

>>> model = layerclock.instrument(model)
>>> model.fit(x, y)
>>> print(layerclock.report(model))
"""

from layerclock._api import instrument, remove, report, reset
from layerclock._errors import LayerclockError, UnknownLayerError
from layerclock._results.profile import Event, Profile, Row, Timing

__all__ = [
    "Event",
    "LayerclockError",
    "Profile",
    "Row",
    "Timing",
    "UnknownLayerError",
    "instrument",
    "remove",
    "report",
    "reset",
]
