"""Pick a format by the file's suffix, and write it whole or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._files import schema
from layerclock._render import chart, page, pstats_file, sheet, trace
from layerclock._results.profile import Profile


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n"


# The longer of two suffixes comes first.
_FORMATS: dict[str, Callable[[Profile], str | bytes]] = {
    ".trace.json": lambda profile: _json(trace.to_trace(profile)),
    ".json": lambda profile: _json(schema.to_data(profile)),
    ".html": page.to_html,
    ".png": partial(chart.to_image, kind="png"),
    ".svg": partial(chart.to_image, kind="svg"),
    ".prof": pstats_file.to_pstats,
    ".csv": sheet.to_csv,
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    name = Path(path).name.lower()
    if suffix := next((each for each in _FORMATS if name.endswith(each)), None):
        return suffix
    raise ValueError(
        f"The suffix of {os.fspath(path)!r} names no format. Use {', '.join(sorted(_FORMATS))}."
    )


def check(path: str | os.PathLike[str]) -> None:
    """Raise now what saving would raise after a long run, as far as that can be known."""
    if suffix_of(path) in (".png", ".svg"):
        chart.require_matplotlib()
    check_folder(path)


def check_folder(path: str | os.PathLike[str]) -> None:
    if not (folder := Path(path).parent).is_dir():
        raise LayerclockError(
            f"{os.fspath(path)!r} cannot be saved: there is no folder {str(folder)!r}. Create it."
        )


def save(profile: Profile, path: str | os.PathLike[str]) -> None:
    check(path)
    content = _FORMATS[suffix_of(path)](profile)
    # A lone surrogate in a name becomes the escape that JSON has for it.
    write(
        path, content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    )


def write(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(os.path.realpath(path))  # so that a link stays a link
    draft = target.with_name(f".layerclock-{secrets.token_hex(8)}")
    try:
        try:
            with open(draft, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise LayerclockError(
            f"{os.fspath(path)!r} cannot be saved: {error.strerror}. Any old file is unchanged."
        ) from error
