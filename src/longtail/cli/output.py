"""Prints for people: columns of text, and under torchrun only from the leader."""

import os
import time
from collections.abc import Sequence

_SECONDS = 3.0


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Lays out columns, each flush to its side in `sides`. Lines never wrap, so grep works."""
    from longtail.wording import printable

    cells = [[printable(cell) for cell in row] for row in rows]
    formats = [f"{side}{max(len(row[i]) for row in cells)}" for i, side in enumerate(sides)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def is_follower() -> bool:
    return "MASTER_ADDR" in os.environ and os.environ.get("RANK", "0") != "0"


def let_the_leader_speak() -> None:
    """Pauses a rank other than 0, so that a mistake that all ranks share is reported once."""
    # Rank 0 ends meanwhile, and torchrun then ends the others.
    if is_follower():
        time.sleep(_SECONDS)
