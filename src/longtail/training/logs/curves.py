"""Thins a run's metrics log for the report, in memory that does not grow with the run."""

from collections.abc import Iterable
from typing import Any

Point = tuple[float, float]

_MOST_LINES = 400


class Curves:
    """Keeps an even selection of each kind of line, the last one always among them."""

    def __init__(self, lines: Iterable[dict[str, Any]] = ()) -> None:
        self._kept: dict[str, list[dict[str, Any]]] = {}
        self._last: dict[str, dict[str, Any]] = {}
        self._counts: dict[str, int] = {}
        for line in lines:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        """Take the next line."""
        kind = line["kind"]
        kept, count = self._kept.setdefault(kind, []), self._counts.get(kind, 0)
        stride = 1 << (count // _MOST_LINES).bit_length()
        if count % stride == 0:
            if len(kept) == _MOST_LINES:
                del kept[1::2]
            kept.append(line)
        self._last[kind], self._counts[kind] = line, count + 1

    def of(self, kind: str, *path: str) -> list[Point]:
        """Return (step, number at `path`) for each line of one kind that has such a number."""
        lines = self._kept.get(kind, [])
        if lines and lines[-1] is not self._last[kind]:
            lines = [*lines, self._last[kind]]
        found = ((line["step"], _at(line, path)) for line in lines)
        return [(step, value) for step, value in found if isinstance(value, int | float)]


def _at(value: Any, path: Iterable[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
