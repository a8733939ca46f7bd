"""Sentences on memory."""

from __future__ import annotations

from collections.abc import Mapping

from layerclock._export.text import printable, size
from layerclock._model.records import Payer
from layerclock._model.work import Memory

KINDS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "saved": "saved for backward",
}
_MOST_HOLDERS = 5


def breakdown(memory: Memory) -> str:
    sizes = ((getattr(memory, kind), name) for kind, name in KINDS.items())
    return ", ".join(f"{size(each)} {name}" for each, name in sizes if each)


def out_of_memory(
    running: Payer | None, paths: Mapping[int, str], held: Mapping[str, Memory]
) -> str:
    """`held` is by path, with "" for what no row holds."""
    if running is None:
        where = "a compiled step, which needs all of its memory before any layer runs"
    elif running.layers:
        where = f"the {running.layers_pass} pass of {paths[running.layers[-1]]}"
    elif running.updates:
        where = f"the optimizer's update of {paths[running.updates[-1]]}"
    elif running.phase == "other":
        where = "code outside the model"
    else:
        where = f"the {running.phase} phase, outside the timed layers"
    lines = [f"memory ran out in {where}."]
    if (whole := Memory.sum(held.values())).total:
        lines.append(f"The model's step holds {breakdown(whole)}. The largest holders:")
    largest = sorted(held, key=lambda path: (-held[path].total, path))[:_MOST_HOLDERS]
    lines += [f"  {x or 'outside layers'}: {breakdown(held[x])}" for x in largest if held[x].total]
    return "\n".join(map(printable, lines))
