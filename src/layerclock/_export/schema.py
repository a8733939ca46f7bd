"""A profile as the plain data of our `.json` format, and back. `docs/formats.md` describes it.

The format follows the fields of `Profile` and of what it holds. A saved profile must open in every
later release, so a new field needs a new version, and a new sample in `tests/saved/`.
"""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from layerclock._model.lifecycle import FASTAI_SPANS, SPANS, Durations, Lifecycle
from layerclock._model.profile import COLUMNS, Profile, Row, Timing
from layerclock._model.records import PHASES, OutputShape
from layerclock._model.work import Bandwidth, Flops, Peak, Roofline

FORMAT = "layerclock profile"
_SINCE = {
    (kind, each.name): each.metadata.get("since", 1)
    for kind in (Profile, Row, Timing)
    for each in dataclasses.fields(kind)
}
VERSION: int = max(_SINCE.values())

_LARGEST = 1e15
_MOST_FLOPS = 1e24
MAX_DEPTH = 400  # no Python program nests its calls of layers deeper
MAX_TEXT = 100_000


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


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST


def _whole(least: int, most: float = _LARGEST) -> _Codec:
    read = _checked(
        f"a whole number from {least} to {most:,.0f}",
        lambda value: type(value) in (int, float) and least <= value <= most and value % 1 == 0,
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


def _not_empty(items: _Codec) -> _Codec:
    return _Codec(
        lambda values: _checked("a list of one or more", bool)(items.read(values)), items.write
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
    "a list of numbers of 0 or more", lambda it: isinstance(it, list) and all(map(_is_amount, it))
)
_NUMBER = _Codec(_checked("a number of 0 or more", _is_amount))
_SIGNED = _Codec(_checked("a number", lambda it: type(it) in (int, float) and _is_amount(abs(it))))
_SIZE = _optional(_whole(0))
_SHAPE = _optional(_list(_SIZE))
_PART_OF_OUTPUT = _Codec(
    lambda part: (_SHAPE if isinstance(part, list) else _SIZE).read(part),
    lambda part: (_SHAPE if isinstance(part, tuple) else _SIZE).write(part),
)
_BY_TYPE: dict[Any, _Codec] = {
    str: _Codec(
        _checked(
            f"text of at most {MAX_TEXT:,} characters",
            lambda value: isinstance(value, str) and len(value) <= MAX_TEXT,
        )
    ),
    bool: _Codec(_checked("true or false", lambda value: isinstance(value, bool))),
    int: _whole(0),
    Flops: _whole(0, _MOST_FLOPS),
    float: _NUMBER,
    tuple[float, ...]: _Codec(lambda values: tuple(_as_numbers(values)), list),
    OutputShape: _optional(_list(_PART_OF_OUTPUT)),
}
# Unlike any other time, this one can be negative: the host may be behind the GPU's clock.
_LEAD = _record(
    Timing,
    dict.fromkeys(("total", "mean", "median", "p95", "min", "max"), _SIGNED)
    | {"count": _whole(1), "samples": _list(_SIGNED)},
)
_BY_FIELD = {
    (Timing, "count"): _whole(1),
    (Row, "depth"): _whole(1, MAX_DEPTH),
    (Row, "path"): _Codec(lambda it: _checked("a name", bool)(_BY_TYPE[str].read(it))),
    (Profile, "_every"): _whole(1),
    (Profile, "_lead"): _optional(_LEAD),
    (Peak, "flops"): _whole(1, _MOST_FLOPS),
    (Bandwidth, "working_set"): _whole(1),
    (Bandwidth, "bytes"): _whole(1),
}
# For a layer without children these equal their namesakes, and are left out.
_OWN_KEYS = {
    name.lstrip("_"): name.lstrip("_").replace("_self", "") for name in COLUMNS if COLUMNS[name].own
}


def to_data(profile: Profile) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **_codec(Profile, VERSION).write(profile)}


def from_data(data: dict[str, Any]) -> Profile:
    profile: Profile = _codec(Profile, int(data["version"])).read(data)
    return profile


@cache
def _codec(kind: Any, version: int) -> _Codec:
    origin, parts = get_origin(kind), get_args(kind)
    if kind in _BY_TYPE:
        return _BY_TYPE[kind]
    if origin is Literal:
        return _one_of(parts)
    if origin is tuple:
        return _list(_codec(parts[0], version))
    if origin is Mapping:
        return _outside(_codec(Timing, version))
    if NoneType in parts:
        return _optional(_codec(parts[0], version))
    if kind is Lifecycle:
        return _Codec(_read_lifecycle, _write_lifecycle)
    fields = {
        name: _BY_FIELD.get((kind, name)) or _codec(hint, version)
        for name, hint in get_type_hints(kind).items()
        if name != "_replicas" and _SINCE.get((kind, name), 1) <= version
    }
    if kind is Profile:
        fields["layers"] = _with_unique_paths(fields["layers"])
        return _record(Profile, fields | {"_replicas": _list(_record(Profile, fields))})
    if kind is Roofline:
        fields |= {name: _not_empty(fields[name]) for name in ("peaks", "bandwidths")}
    record = _record(kind, fields)
    return _without_equal_own_times(record) if kind is Row else record


def _with_unique_paths(rows: _Codec) -> _Codec:
    """A layer named "a/b" and the layer "b" in "a" could once be saved under one path."""

    def read(data: Any) -> Any:
        unique: dict[str, Row] = {}
        for row in rows.read(data):
            path = row.path if row.path not in unique else f"{row.path}#{len(unique) + 1}"
            unique.setdefault(path, replace(row, path=path))
        return tuple(unique.values())

    return _Codec(read, rows.write)


def _without_equal_own_times(row: _Codec) -> _Codec:
    def read(data: Any) -> Any:
        return row.read({own: _as_object(data).get(key) for own, key in _OWN_KEYS.items()} | data)

    def write(it: Row) -> Any:
        data = row.write(it)
        return {k: v for k, v in data.items() if k not in _OWN_KEYS or v != data[_OWN_KEYS[k]]}

    return _Codec(read, write)


def _outside(timing: _Codec) -> _Codec:
    known = _one_of((*PHASES, "both"))
    return _Codec(
        lambda data: {
            None if known.read(key) == "both" else key: _at(f".{key}", timing.read, value)
            for key, value in _as_object(data).items()
        },
        lambda it: {key or "both": timing.write(value) for key, value in it.items()},
    )


_DURATIONS = _record(
    Durations,
    {"count": _whole(0), "total": _NUMBER, "max": _NUMBER}
    | {"kept": _Codec(lambda values: array("d", _as_numbers(values)), list)},
)


def _read_lifecycle(data: Any) -> Any:
    names = FASTAI_SPANS if "train_zero_grad" in _as_object(data) else SPANS
    return _record(lambda **spans: Lifecycle(spans), dict.fromkeys(names, _DURATIONS)).read(data)


def _write_lifecycle(tree: Lifecycle) -> Any:
    return {name: _DURATIONS.write(span) for name, span in tree._spans.items()}
