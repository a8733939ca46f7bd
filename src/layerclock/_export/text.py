"""Numbers and users' names as they are shown to a person."""

from __future__ import annotations

import html

from rich.text import Text

from layerclock._model.records import Shape

ESTIMATE = "~"  # before a time that was not measured alone


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey, such as escape codes and line breaks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def html_text(content: str) -> str:
    return html.escape(printable(content))


def plain(content: str, style: str = "") -> Text:
    """Text that neither `rich` nor a terminal takes for instructions."""
    return Text(printable(content), style)


def unit_for(seconds: float) -> tuple[str, float]:
    """The unit in which to show times up to about `seconds`, and its length in seconds."""
    return ("s", 1.0) if seconds >= 10 else ("ms", 1e-3) if seconds >= 3e-3 else ("µs", 1e-6)


def in_unit(seconds: float, unit: float) -> str:
    """Fixed decimals, so that a column lines up. A time that ran never reads as zero."""
    decimals = 1 if unit < 1e-3 else 2
    least = 10**-decimals
    value = seconds / unit
    return f"{value:.{decimals}f}" if value >= least / 2 else f"<{least}"


def duration(seconds: float) -> str:
    """Three significant digits and a unit."""
    for name, unit in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds / unit < 999.5:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def plus_minus(spread: float) -> str:
    return f"±{spread:.0%}" if spread < 9.995 else f"±{spread:.0f}×"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.005 else "<1%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dimensions(shape: Shape) -> str:
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def rate(per_second: float, things: str) -> str:
    return f"{per_second:,.0f} {things}/s" if per_second >= 99.5 else f"{per_second:.3g} {things}/s"


def scaled(amount: float, unit: str = "") -> str:
    """Three significant digits and a decimal prefix, as "1.25 GFLOP" or, with no unit, "1.25 G"."""
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if amount < 999.5 or prefix == "E":
            break
        amount /= 1000
    return f"{amount:.3g} {prefix}{unit}".strip()


def size(count: float) -> str:
    return scaled(count, "B")
