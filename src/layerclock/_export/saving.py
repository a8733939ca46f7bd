"""Pick a format by the file's suffix, and write it whole or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._export import page, pstats_file, schema, sheet, sweep_sheet, trace
from layerclock._export.charts import chart, drawing, sweep_chart
from layerclock._model.profile import Profile
from layerclock._model.sweep import Sweep


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n"


# The longer of two suffixes comes first.
_FORMATS: dict[str, Callable[[Profile], str | bytes]] = {
    ".trace.json": lambda profile: _json(trace.to_trace(profile)),
    ".json": lambda profile: _json(schema.to_data(profile)),
    ".html": page.to_html,
    ".png": lambda profile: chart.chart_of(profile).image("png"),
    ".svg": lambda profile: chart.chart_of(profile).image("svg"),
    ".prof": pstats_file.to_pstats,
    ".csv": lambda profile: sheet.sheet_of(profile).to_csv(),
}


_SWEEP_FORMATS: dict[str, Callable[[Sweep], str | bytes]] = {
    ".json": lambda sweep: _json(sweep_sheet.to_data(sweep)),
    ".csv": lambda sweep: sweep_sheet.sheet_of(sweep).to_csv(),
    ".png": lambda sweep: sweep_chart.chart_of(sweep).image("png"),
    ".svg": lambda sweep: sweep_chart.chart_of(sweep).image("svg"),
}


def suffix_of(path: str | os.PathLike[str], formats: Collection[str] = _FORMATS) -> str:
    name = Path(path).name.lower()
    if suffix := next((each for each in formats if name.endswith(each)), None):
        return suffix
    raise ValueError(
        f"The suffix of {os.fspath(path)!r} names no format. Use {', '.join(sorted(formats))}."
    )


def check(path: str | os.PathLike[str], formats: Collection[str] = _FORMATS) -> None:
    """Raise now what saving would raise after a long run, as far as that can be known."""
    if suffix_of(path, formats) in (".png", ".svg"):
        drawing.require_matplotlib()
    check_folder(path)


def check_folder(path: str | os.PathLike[str]) -> None:
    if not (folder := Path(path).parent).is_dir():
        raise LayerclockError(
            f"{os.fspath(path)!r} cannot be saved: there is no folder {str(folder)!r}. Create it."
        )


def save(result: Profile | Sweep, path: str | os.PathLike[str]) -> None:
    formats: dict[str, Any] = _SWEEP_FORMATS if isinstance(result, Sweep) else _FORMATS
    check(path, formats)
    write(path, formats[suffix_of(path, formats)](result))


def write(path: str | os.PathLike[str], content: str | bytes) -> None:
    if isinstance(content, str):  # a lone surrogate in a name becomes JSON's escape for it
        content = content.encode("utf-8", "backslashreplace")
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
