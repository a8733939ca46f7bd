"""Each process of a job saves a file of its own, beside the path that the user gave."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Rank(NamedTuple):
    number: int
    world_size: int

    @classmethod
    def from_environment(cls) -> Rank | None:
        """As `torchrun` and other launchers set it."""
        number, count = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        is_set = number.isdecimal() and count.isdecimal() and int(number) < int(count) > 1
        return cls(int(number), int(count)) if is_set else None


def path_for(path: Path, rank: Rank | None) -> Path:
    """`p.json` becomes `p.rank0of2.json`."""
    if rank is None:
        return path
    stem, suffix = _split(path)
    return path.with_name(f"{stem}.rank{rank.number}of{rank.world_size}{suffix}")


def find(path: str | os.PathLike[str]) -> dict[Rank, Path]:
    """The ranks' files of the job that wrote last. Empty if that was one process, or none."""
    stem, suffix = _split(path := Path(path))
    pattern = re.compile(rf"{re.escape(stem)}\.rank(\d{{1,6}})of(\d{{1,6}}){re.escape(suffix)}")
    with suppress(OSError):
        matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
        files = {Rank(int(each[1]), int(each[2])): path.with_name(each[0]) for each in matches}
        written = {rank: file.stat().st_mtime for rank, file in files.items()}
        latest = max(written, key=written.__getitem__, default=None)
        if latest and not (path.exists() and path.stat().st_mtime >= written[latest]):
            return {
                rank: file for rank, file in files.items() if rank.world_size == latest.world_size
            }
    return {}


def _split(path: Path) -> tuple[str, str]:
    length = len(".trace.json" if path.name.lower().endswith(".trace.json") else path.suffix)
    return path.name[: len(path.name) - length], path.name[len(path.name) - length :]
