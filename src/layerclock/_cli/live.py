"""`layerclock watch`: show a profile in the terminal, and again whenever its file changes."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live

from layerclock._analysis.groups import is_large
from layerclock._errors import LayerclockError
from layerclock._export import rank_files, saving
from layerclock._export.loading import load
from layerclock._export.tables.table import Table, View
from layerclock._export.text import duration, plain
from layerclock._model.profile import Profile

_POLL_SECONDS = 0.5


def watch(options: argparse.Namespace) -> int:
    path, console = options.profile, Console()
    if saving.suffix_of(path) != ".json":
        raise LayerclockError(f"{path!r} cannot be watched. Give save_to a .json file.")
    with suppress(KeyboardInterrupt):
        (_redraw if console.is_terminal else _append)(path, console)
    return 0


def _versions(path: str) -> Iterator[tuple[Profile | str, float | None]]:
    """Twice a second, the profile or why there is none, and when the file was written."""
    seen = None
    content: Profile | str = ""
    while True:
        try:
            statuses = [os.stat(each) for each in rank_files.find(path).values() or [path]]
        except OSError:
            seen = None
            yield f"Waiting for {path!r}. It is written after the first step.", None
        else:
            if seen != (seen := [(x.st_ino, x.st_mtime_ns, x.st_size) for x in statuses]):
                content = _read(path)
            yield content, min(each.st_mtime for each in statuses)
        time.sleep(_POLL_SECONDS)


def _read(path: str) -> Profile | str:
    try:
        return load(path)
    except LayerclockError as error:  # another program may be halfway through copying it
        return str(error)


def _append(path: str, _: Console) -> None:
    """For a pipe or a log."""
    last: Profile | str = ""
    for content, _written in _versions(path):
        if content != last:
            print(last := content, end="\n\n", flush=True)


def _redraw(path: str, console: Console) -> None:
    shown, table = None, Group()
    with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
        for content, written in _versions(path):
            if shown != (shown := (content, console.size)):
                table = Group(
                    plain(content) if isinstance(content, str) else _fitted(content, console)
                )
            age = (
                ""
                if written is None
                else f"Written {duration(max(round(time.time() - written), 1))} ago. "
            )
            live.update(Group(table, plain(f"{age}Ctrl-C quits.", "dim")), refresh=True)


def _fitted(profile: Profile, console: Console) -> Table:
    """With only the slowest layers, if the window is too low for all."""
    table, top = Table(profile, None), min(len(profile.layers), console.height)
    while top > 1 and (excess := len(console.render_lines(table)) + 1 - console.height) > 0:
        top = max(top - excess, 1)
        table = Table(profile, View(top=top, group=is_large(profile)))
    return table
