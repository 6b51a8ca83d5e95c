"""Helpers for messages: suggesting a name, listing several, and showing a user's text."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(name: str, known: Iterable[str], shown: int = 20) -> str:
    """Words a hint for an unknown name: the closest known one, or else the list."""
    names = list(known)
    return joined(name, names) or closest(name, names) or f"choose from {listed(names, shown)}"


def joined(name: str, known: Sequence[str]) -> str | None:
    parts = [part.strip() for part in name.split(",")]
    several = len(parts) > 1 and all(part in known for part in parts)
    return f"give {listed(parts)} one by one, not joined by commas" if several else None


def closest(name: str, known: Iterable[str]) -> str | None:
    folded = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7)
    return f"did you mean {folded[close[0]]!r}?" if close else None


def listed(names: Sequence[str], shown: int = 20) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + more


def printable(text: str) -> str:
    """Escapes the control characters in a user's text, so that they cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
