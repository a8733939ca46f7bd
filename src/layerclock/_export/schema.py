"""A profile as the plain data of our `.json` format, and back. `docs/formats.md` describes it.

A saved profile must open in every later release. So a change to these tables needs a new `VERSION`,
a migration in `from_data`, and a new sample in `tests/saved/`.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from layerclock._model.lifecycle import FASTAI_SPANS, SPANS, Durations, Lifecycle
from layerclock._model.profile import Event, Phases, Profile, Row, Timing
from layerclock._model.records import EXECUTIONS, MODES, PHASES, Clock

FORMAT = "layerclock profile"
VERSION = 2

_LARGEST = 1e15


class Malformed(ValueError):
    """The data is not what the format says. `where` is the way to the fault."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.where = ""


class _Codec(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any] = lambda value: value


def _checked(wanted: str, test: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not test(value):
            raise Malformed(f"should be {wanted}")
        return value

    return read


def _at(step: str, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except Malformed as error:
        error.where = step + error.where
        raise


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST and math.isfinite(value)


def _whole(least: int) -> _Codec:
    read = _checked(
        f"a whole number of {least} or more",
        lambda value: _is_number(value) and value >= least and value % 1 == 0,
    )
    return _Codec(lambda value: int(read(value)))


def _one_of(choices: tuple[str, ...]) -> _Codec:
    return _Codec(_checked(f"one of {', '.join(choices)}", choices.__contains__))


def _optional(codec: _Codec) -> _Codec:
    return _Codec(
        lambda value: None if value is None else codec.read(value),
        lambda value: None if value is None else codec.write(value),
    )


def _list(codec: _Codec) -> _Codec:
    return _Codec(
        lambda values: tuple(_at(f"[{i}]", codec.read, v) for i, v in enumerate(_as_list(values))),
        lambda values: list(map(codec.write, values)),
    )


def _record(make: Callable[..., Any], fields: Mapping[str, _Codec]) -> _Codec:
    """A key is its attribute's name without any leading underscore."""
    keys = {name: name.lstrip("_") for name in fields}

    def read(data: Any) -> Any:
        if missing := [key for key in keys.values() if key not in _as_object(data)]:
            raise Malformed(f"lacks {missing[0]!r}")
        return make(**{n: _at(f".{key}", fields[n].read, data[key]) for n, key in keys.items()})

    return _Codec(
        read, lambda it: {key: fields[n].write(getattr(it, n)) for n, key in keys.items()}
    )


_as_list = _checked("a list", lambda value: isinstance(value, list))
_as_object = _checked("an object", lambda value: isinstance(value, dict))
_as_numbers = _checked(
    "a list of numbers", lambda values: isinstance(values, list) and all(map(_is_number, values))
)

_TEXT = _Codec(_checked("text", lambda value: isinstance(value, str)))
_FLAG = _Codec(_checked("true or false", lambda value: isinstance(value, bool)))
_NUMBER = _Codec(_checked("a number", _is_number))
_COUNT = _whole(0)
_CLOCK = _one_of(get_args(Clock))
_SIZE = _optional(_COUNT)
_SHAPE = _optional(_list(_SIZE))
_OUTPUT_SHAPE = _optional(
    _list(
        _Codec(
            lambda part: (_SHAPE if isinstance(part, list) else _SIZE).read(part),
            lambda part: (_SHAPE if isinstance(part, tuple) else _SIZE).write(part),
        )
    )
)

_TIMING = _record(
    Timing,
    {"count": _whole(1)}
    | dict.fromkeys(("total", "mean", "median", "p95", "min", "max"), _NUMBER)
    | {"samples": _Codec(lambda values: tuple(_as_numbers(values)), list)},
)
_MAYBE_TIMING = _optional(_TIMING)

_ROW_TIMINGS = ("forward", "backward", "_both", "forward_host", "backward_host", "_both_host")
# For a layer without children these equal their namesakes, and are left out.
_OWN_TIMINGS = {
    "forward_self": "forward",
    "backward_self": "backward",
    "_both_self": "_both",
    "_both_self_host": "_both_host",
}
_WHOLE_ROW = _record(
    Row,
    dict.fromkeys(("name", "path", "type"), _TEXT)
    | {"depth": _whole(1), "params": _COUNT, "output_shape": _OUTPUT_SHAPE, "calls": _NUMBER}
    | {"clock": _CLOCK, "note": _optional(_TEXT), "bootstraps": _SIZE}
    | dict.fromkeys((*_ROW_TIMINGS, *_OWN_TIMINGS), _MAYBE_TIMING),
)
_OWN_KEYS = {own.lstrip("_"): whole.lstrip("_") for own, whole in _OWN_TIMINGS.items()}


def _read_row(data: Any) -> Any:
    defaults = {own: _as_object(data).get(whole) for own, whole in _OWN_KEYS.items()}
    return _WHOLE_ROW.read(defaults | data)


def _write_row(row: Row) -> Any:
    data = _WHOLE_ROW.write(row)
    return {k: v for k, v in data.items() if k not in _OWN_KEYS or v != data[_OWN_KEYS[k]]}


def _read_outside(data: Any) -> Any:
    known = _one_of((*PHASES, "both"))
    return {
        None if known.read(key) == "both" else key: _at(f".{key}", _TIMING.read, timing)
        for key, timing in _as_object(data).items()
    }


_OUTSIDE = _Codec(_read_outside, lambda it: {k or "both": _TIMING.write(t) for k, t in it.items()})

_DURATIONS = _record(
    Durations,
    {"count": _COUNT, "total": _NUMBER, "max": _NUMBER}
    | {"kept": _Codec(lambda values: array("d", _as_numbers(values)), list)},
)


def _read_lifecycle(data: Any) -> Any:
    names = FASTAI_SPANS if "train_zero_grad" in _as_object(data) else SPANS
    return _record(lambda **spans: Lifecycle(spans), dict.fromkeys(names, _DURATIONS)).read(data)


_LIFECYCLE = _Codec(
    _read_lifecycle,
    lambda tree: {name: _DURATIONS.write(span) for name, span in tree._spans.items()},
)

_EVENT = _record(
    Event,
    {"step": _COUNT, "path": _TEXT, "phase": _one_of(PHASES)}
    | {"start": _NUMBER, "end": _NUMBER, "device": _TEXT},
)

_REPLICA_FIELDS = {
    "model": _TEXT,
    "mode": _one_of(MODES),
    "execution": _one_of(EXECUTIONS),
    "device": _TEXT,
    "_worker": _optional(_COUNT),
    "clock": _CLOCK,
    "batch_shape": _SHAPE,
    "_every": _whole(1),
    "warmup": _COUNT,
    "_warmup_seconds": _NUMBER,
    "_only_warmup": _FLAG,
    "_steps_are_calls": _FLAG,
    "dropped": _COUNT,
    "bootstraps": _SIZE,
    "overhead": _optional(_NUMBER),
    "_overhead_laps": _COUNT,
    "notes": _list(_TEXT),
    "step": _TIMING,
    "step_host": _MAYBE_TIMING,
    "_lead": _MAYBE_TIMING,
    "phases": _record(Phases, dict.fromkeys(PHASES, _MAYBE_TIMING)),
    "_outside": _OUTSIDE,
    "_outside_host": _OUTSIDE,
    "callbacks": _MAYBE_TIMING,
    "_epoch_callbacks": _MAYBE_TIMING,
    "layers": _list(_Codec(_read_row, _write_row)),
    "events": _list(_EVENT),
    "lifecycle": _LIFECYCLE,
}
_PROFILE = _record(
    Profile, _REPLICA_FIELDS | {"_replicas": _list(_record(Profile, _REPLICA_FIELDS))}
)


def to_data(profile: Profile) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **_PROFILE.write(profile)}


def from_data(data: dict[str, Any]) -> Profile:
    profile: Profile = _PROFILE.read(_from_version_1(data) if data["version"] < 2 else data)
    return profile


def _from_version_1(data: Any) -> Any:
    """Version 2 gave a profile, each replica and each row a count of bootstraps."""
    if not isinstance(data, dict):
        return data
    lists = {key: data[key] for key in ("layers", "replicas") if isinstance(data.get(key), list)}
    return (
        data | {"bootstraps": None} | {k: list(map(_from_version_1, v)) for k, v in lists.items()}
    )
