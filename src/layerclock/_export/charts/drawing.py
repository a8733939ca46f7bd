"""What the charts share: a figure to draw on, and users' names as text."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layerclock._errors import optional_import
from layerclock._export.text import printable


def require_matplotlib() -> None:
    optional_import("matplotlib", "A chart")


class Chart(NamedTuple):
    size: tuple[float, float]
    draw: Callable[[Any, bool], None]  # on these axes. Does the file keep its letters as text?

    def plot(self, ax: Any) -> Any:
        require_matplotlib()
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=self.size, layout="constrained").subplots()
        self.draw(ax, False)
        return ax.figure

    def image(self, kind: str) -> bytes:
        require_matplotlib()
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        out = io.BytesIO()
        with rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's viewer has its fonts
            figure = Figure(figsize=self.size, layout="constrained")
            self.draw(figure.subplots(), kind == "svg")
            figure.savefig(out, format=kind, dpi=150)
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
