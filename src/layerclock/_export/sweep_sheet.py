"""A sweep's points as flat records: CSV, JSON or a pandas DataFrame."""

from __future__ import annotations

import math
from typing import Any

from layerclock._export.sheet import Sheet
from layerclock._export.tables.sweep_table import label, seconds_of
from layerclock._model.sweep import Point, Sweep

_FIGURES = [(each, s) for each in ("forward", "backward") for s in ("median", "p95", "min")]
_SECONDS = [*(f"{each}_{statistic}_s" for each, statistic in _FIGURES), "total_s"]
_FACTS = ("input_shape", "mode", "execution", "device", "params", "output_shape", "steps")


def sheet_of(sweep: Sweep) -> Sheet:
    columns = list(dict.fromkeys([*sweep._axes, *_SECONDS, *_FACTS, "noisy", "note", "error"]))
    return Sheet(columns, [list(map(_record(point).get, columns)) for point in sweep])


def _record(point: Point) -> dict[str, Any]:
    record: dict[str, Any] = {
        "input_shape": point.input_shape,
        "noisy": point.noisy,
        "error": point.error,
    }
    if row := point.row:
        timings = ((getattr(row, each), statistic) for each, statistic in _FIGURES)
        seconds = [timing and getattr(timing, statistic) for timing, statistic in timings]
        record |= dict(zip(_SECONDS, [*seconds, seconds_of(point)], strict=True))
        record |= {"params": row.params, "output_shape": row.output_shape, "note": row.note}
        record |= {"steps": row.forward and row.forward.count, **point._facts}
    return record | {name: _plain(value) for name, value in point.values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | str | None) else label(value)


def to_data(sweep: Sweep) -> dict[str, Any]:
    columns, rows = sheet_of(sweep)
    points = [dict(zip(columns, cells, strict=True)) for cells in rows]
    facts = {"name": sweep.name, "axes": list(sweep._axes), "interrupted": sweep.interrupted}
    return {"format": "layerclock sweep", "version": 1, **facts, "points": points}
