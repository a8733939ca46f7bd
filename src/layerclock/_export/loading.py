"""Read a saved profile, or say in one line why that cannot be done."""

from __future__ import annotations

import json
import os
from typing import Any

from layerclock._analysis import merging
from layerclock._errors import LayerclockError
from layerclock._export import rank_files, schema
from layerclock._model.profile import Profile

MAX_BYTES = 512 * 2**20
MAX_CONTAINERS = 4_000_000  # lists and objects. Each takes some tens of times its size in the file.

_NOT_OURS = "is not a layerclock profile. Only a file saved as .json can be loaded."
_SAVE_AGAIN = "Save the profile again."


class _Missing(LayerclockError, FileNotFoundError):
    pass


class _Unreadable(Exception):
    """Its message goes on from the name of the file."""


def load(path: str | os.PathLike[str]) -> Profile:
    """Read a profile that was saved as `.json`. No framework is needed.

    If the ranks of a job each kept a file for this path, they are merged.
    """
    if not (files := rank_files.find(path)):
        return _load(path)
    profiles = {rank.number: _load(file) for rank, file in files.items()}
    try:
        return merging.merge(profiles, next(iter(files)).world_size)
    except ValueError as error:
        raise LayerclockError(f"The ranks' files for {os.fspath(path)!r} differ. {error}") from None


def _load(path: str | os.PathLike[str]) -> Profile:
    name = repr(os.fspath(path))
    try:
        return _profile_in(_data_in(path))
    except FileNotFoundError:
        raise _Missing(f"{name} does not exist. Check the path.") from None
    except OSError as error:
        raise LayerclockError(f"{name} cannot be read: {error.strerror}.") from None
    except MemoryError:
        raise LayerclockError(
            f"{name} needs more memory to load than there is. Free some."
        ) from None
    except _Unreadable as error:
        raise LayerclockError(f"{name} {error}") from None


def _data_in(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size or MAX_BYTES  # a pipe has none
        content = file.read(size + 1) if size <= MAX_BYTES else b""
    if max(size, len(content)) > MAX_BYTES:
        raise _Unreadable(f"is over {MAX_BYTES >> 20} MB, too large to be a layerclock profile.")
    if content.count(b"{") + content.count(b"[") > MAX_CONTAINERS:
        raise _Unreadable(f"has over {MAX_CONTAINERS:,} lists and objects, too many for a profile.")
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise _Unreadable(
            f"is not UTF-8 at byte {error.start:,}: it is cut short, in another encoding, or not a "
            f"layerclock profile. {_SAVE_AGAIN}"
        ) from None
    except json.JSONDecodeError as error:
        where = f"is not valid JSON at line {error.lineno}, column {error.colno}"
        causes = f"{where}: it is cut short, damaged, or not a layerclock profile."
        raise _Unreadable(f"{causes if content else 'is empty.'} {_SAVE_AGAIN}") from None
    except (RecursionError, ValueError):  # absurd nesting, or an absurd number
        raise _Unreadable(_NOT_OURS) from None


def _profile_in(data: Any) -> Profile:
    if not isinstance(data, dict) or data.get("format") != schema.FORMAT:
        raise _Unreadable(_NOT_OURS)
    version = data.get("version")
    if (
        not isinstance(version, int | float)
        or isinstance(version, bool)
        or not 1 <= version < 1e6
        or version % 1
    ):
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
