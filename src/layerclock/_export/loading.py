"""Read a saved profile, or say in one line why that cannot be done."""

from __future__ import annotations

import json
import os
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._export import schema
from layerclock._model.profile import Profile

MAX_BYTES = 512 * 2**20
_SNIFF_BYTES = 4096
_NOT_OURS = "is not a layerclock profile. Only a file saved as .json can be loaded."
_SAVE_AGAIN = "Save the profile again."


class _Missing(LayerclockError, FileNotFoundError):
    pass


class _Unreadable(Exception):
    """Its message goes on from the name of the file."""


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a profile that was saved as `.json`. No framework is needed."""
    name = repr(os.fspath(path))
    try:
        return _profile_in(_data_in(_text_of(path)))
    except FileNotFoundError:
        raise _Missing(f"{name} does not exist. Check the path.") from None
    except OSError as error:
        raise LayerclockError(f"{name} cannot be read: {error.strerror}.") from None
    except _Unreadable as error:
        raise LayerclockError(f"{name} {error}") from None


def _text_of(path: str | os.PathLike[str]) -> str:
    too_large = _Unreadable(f"is over {MAX_BYTES >> 20} MB, too large to be a layerclock profile.")
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise too_large
        start = file.read(_SNIFF_BYTES)
        encoding = json.detect_encoding(start)  # which knows the byte-order marks
        opening = start.decode(encoding, "replace").lstrip()
        if not opening and len(start) < _SNIFF_BYTES:
            raise _Unreadable(f"is empty. {_SAVE_AGAIN}")
        if opening[:1] not in ("{", ""):
            raise _Unreadable(_NOT_OURS)
        content = start + file.read(MAX_BYTES)
    if len(content) > MAX_BYTES:  # a pipe has no size
        raise too_large
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end >= len(content):
            raise _Unreadable(f"is cut short. {_SAVE_AGAIN}") from None
        raise _Unreadable(f"is not UTF-8 at byte {error.start:,}. Save it as UTF-8.") from None


def _data_in(text: str) -> Any:
    if schema.FORMAT not in text:  # spares parsing somebody else's large file
        raise _Unreadable(
            _NOT_OURS if len(text) > 40 or "}" in text else f"is cut short. {_SAVE_AGAIN}"
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if "}" not in text[error.pos :]:
            raise _Unreadable(f"is cut short. {_SAVE_AGAIN}") from None
        place = f"line {error.lineno}, column {error.colno}"
        raise _Unreadable(f"is not valid JSON at {place}. {_SAVE_AGAIN}") from None
    except (RecursionError, ValueError):  # absurd nesting, or an absurd number
        raise _Unreadable(_NOT_OURS) from None


def _profile_in(data: dict[str, Any]) -> Profile:
    if data.get("format") != schema.FORMAT:
        raise _Unreadable(_NOT_OURS)
    version = data.get("version")
    if not isinstance(version, int | float) or isinstance(version, bool) or not version >= 1:
        raise _Unreadable(f"is damaged: it has no valid version number. {_SAVE_AGAIN}")
    if version > schema.VERSION:
        raise _Unreadable(
            f"is in format version {version:g}, and this layerclock reads up to version "
            f"{schema.VERSION}. Upgrade layerclock."
        )
    try:
        return schema.from_data(data)
    except schema.Malformed as error:
        where = error.where.lstrip(".") or "the profile"
        raise _Unreadable(f"is damaged: {where} {error}. {_SAVE_AGAIN}") from None
