"""What lets a result be printed, handed to `rich`, or left as the value of a notebook's cell."""

from __future__ import annotations

from typing import Any


class Displayable:
    def __rich__(self) -> Any:
        """Its table."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.__rich__())

    def _repr_html_(self) -> str:
        return str(self.__rich__()._repr_html_())
