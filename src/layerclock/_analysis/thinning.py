"""A profile with fewer samples, which is quick enough to save again and again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from layerclock._model.lifecycle import Lifecycle
from layerclock._model.profile import Phases, Profile, Row, Timing

_SAMPLES = 64
_DURATIONS = 1024


def thinned(profile: Profile) -> Profile:
    """Every count, total and median stays as it is. Of the steps in detail, the last one stays."""
    last = max((event.step for event in profile.events), default=0)
    spans = profile.lifecycle._spans
    thin: Profile = _thinned(profile)
    return replace(
        thin,
        events=tuple(event for event in profile.events if event.step == last),
        lifecycle=Lifecycle({k: replace(v, kept=v.kept[:_DURATIONS]) for k, v in spans.items()}),
        _replicas=tuple(map(thinned, profile._replicas)),
    )


def _thinned(value: Any) -> Any:
    if isinstance(value, Timing):
        return replace(value, samples=value.samples[:: -(-len(value.samples) // _SAMPLES) or 1])
    if isinstance(value, Profile | Row | Phases):
        parts = {each.name: getattr(value, each.name) for each in fields(value)}
        if isinstance(value, Profile):
            parts["layers"] = tuple(map(_thinned, value.layers))
        return type(value)(**{name: _thinned(part) for name, part in parts.items()})
    if isinstance(value, Mapping):
        return {key: _thinned(part) for key, part in value.items()}
    return value
