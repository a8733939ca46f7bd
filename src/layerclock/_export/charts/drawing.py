"""What the charts share: a figure to draw on, and users' names as text."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from layerclock._errors import optional_import
from layerclock._export.text import printable


def require_matplotlib() -> None:
    optional_import("matplotlib", "A chart")


_Draw: TypeAlias = Callable[[Any, bool], None]  # on these axes. Does the file keep letters as text?
_HEIGHT_BELOW = 2.4


class Chart(NamedTuple):
    size: tuple[float, float]
    draw: _Draw
    draw_below: _Draw | None = None  # left out on the user's own axes

    def plot(self, ax: Any) -> Any:
        require_matplotlib()
        if ax is None:
            from matplotlib import pyplot

            return self._figure(pyplot.figure, as_text=False)
        self.draw(ax, False)
        return ax.figure

    def _figure(self, make: Callable[..., Any], as_text: bool) -> Any:
        width, height = self.size
        if self.draw_below is None:
            figure = make(figsize=self.size, layout="constrained")
            self.draw(figure.subplots(), as_text)
            return figure
        figure = make(figsize=(width, height + _HEIGHT_BELOW), layout="constrained")
        above, below = figure.subfigures(2, height_ratios=[height, _HEIGHT_BELOW])
        self.draw(above.subplots(), as_text)
        self.draw_below(below.subplots(), as_text)
        return figure

    def image(self, kind: str) -> bytes:
        require_matplotlib()
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        out = io.BytesIO()
        with rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's viewer has its fonts
            self._figure(Figure, kind == "svg").savefig(out, format=kind, dpi=150)
        return out.getvalue()


def lettering(texts: Sequence[str], as_text: bool) -> tuple[list[str], dict[str, Any]]:
    """The texts, with what no font can draw spelled out, and the style to draw them in."""
    texts = list(map(printable, texts))
    fonts, missing = _fonts_for("".join(texts))
    spelled = {} if as_text else {ord(c): c.encode("unicode_escape").decode() for c in missing}
    return [text.translate(spelled) for text in texts], {"parse_math": False, "fontfamily": fonts}


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The font families that cover `text`, and the characters that no installed font has."""
    from matplotlib import font_manager, rcParams

    def lacking(path: str, characters: set[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {each for each in characters if not font.get_char_index(ord(each))}

    fonts = list(rcParams["font.family"])
    missing = lacking(font_manager.findfont(font_manager.FontProperties()), set(text))
    for entry in font_manager.fontManager.ttflist:
        usable = entry.style == "normal" and "Last Resort" not in entry.name
        if missing and usable and (fewer := lacking(entry.fname, missing)) != missing:
            fonts, missing = [*fonts, entry.name], fewer
    return fonts, missing
