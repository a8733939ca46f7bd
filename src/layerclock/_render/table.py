"""A profile as a table for a terminal, a log or a notebook."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._render import prose, straggler
from layerclock._render.grid import layout
from layerclock._render.lines import View, layer_lines, rest_lines
from layerclock._render.text import plain, unit_for
from layerclock._results.profile import Profile

__all__ = ["Table", "View"]

# Printing a profile with more rows than this shows the slowest few.
_LONGEST_TREE = 60
_SLOWEST = 20

_NARROWEST, _WIDEST, _NOTEBOOK_WIDTH = 60, 120, 110
_ASCII = str.maketrans("├└│─█▏▎▍▌▋▊▉±×µ…", "|`|-#   ####~xu~")
_HTML = '<pre style="font-family:monospace;line-height:1.25;overflow-x:auto">{code}</pre>'


class Table:
    """Print it, hand it to `rich`, or leave it as the value of a notebook's cell."""

    def __init__(self, profile: Profile, view: View | None) -> None:
        self._profile = profile
        self._abridged = view is None and len(profile.layers) > _LONGEST_TREE
        self._view = view or (View(top=_SLOWEST) if self._abridged else View())

    def __repr__(self) -> str:
        on_terminal = getattr(sys.stdout, "isatty", bool)()
        width = shutil.get_terminal_size().columns if on_terminal else 80
        text = self._print(min(max(width, _NARROWEST), _WIDEST)).export_text()
        return "\n".join(line.rstrip() for line in _encodable(text).splitlines())

    def _repr_html_(self) -> str:
        return self._print(_NOTEBOOK_WIDTH).export_html(inline_styles=True, code_format=_HTML)

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        profile = self._profile
        title, steps = prose.header(profile)
        yield plain(title, "bold")
        yield plain(steps)
        yield Text()

        layers = layer_lines(profile, self._view)
        notes = list(dict.fromkeys(line.note for line in layers if line.note))
        unit_name, unit = unit_for(profile.step.median)
        yield layout(
            profile,
            layers,
            rest_lines(profile, self._view),
            headings=("Type", "") if self._view.by_type else ("Layer", "Type"),
            notes=notes,
            unit=unit,
            width=options.max_width,
        )
        legend = [
            f"Times are medians in {unit_name} a step.",
            prose.clocks(profile),
            self._legend(),
        ]
        yield plain(" ".join(filter(None, legend)), "dim")
        yield plain(prose.overhead(profile), "dim")
        if profile._steps_are_calls:
            yield plain(prose.STEPS_ARE_CALLS, "dim")
        for number, note in enumerate(notes, 1):
            yield plain(f"[{number}] {note}", "dim")
        if between_steps := prose.callbacks(profile):
            yield plain(between_steps)
        warnings = (prose.distortion, prose.launch_bound, prose.stalls)
        for note in (*(each for warn in warnings for each in warn(profile)), *profile.notes):
            yield plain(f"Note: {note}", "yellow")
        if verdict := prose.verdict(profile):
            yield Text()
            yield plain(verdict, "bold")
        if len(profile.replicas) > 1:
            yield Text()
            yield from straggler.describe(profile)

    def _print(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False)
        console.print(self)
        return console

    def _legend(self) -> str:
        if self._abridged:
            return (
                f"These are the {_SLOWEST} slowest of {len(self._profile.layers):,} layers. See "
                "all with .table(), or try .table(by_type=True) or .table(depth=1)."
            )
        return "A line of several layers adds their medians." if self._view.by_type else ""


def _encodable(text: str) -> str:
    """Fall back to ASCII where printing would otherwise raise."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
