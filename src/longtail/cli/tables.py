"""Prints columns of text."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Columns, each flush to its side in `sides`. No line is wrapped, so each can be grepped."""
    from longtail.wording import printable

    cells = [[printable(cell) for cell in row] for row in rows]
    formats = [f"{side}{max(len(row[i]) for row in cells)}" for i, side in enumerate(sides)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)
