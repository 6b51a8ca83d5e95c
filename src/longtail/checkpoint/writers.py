"""Keeps one model from burying or deleting the versions that another has saved."""

from typing import Any
from weakref import WeakKeyDictionary

from longtail.checkpoint.directory import Directory
from longtail.errors import StateError
from longtail.table.discovery import tables, unwrapped

# For each model and table, by run: the latest version there when it last saved or loaded.
_seen: WeakKeyDictionary[Any, dict[str, int]] = WeakKeyDictionary()


def note(model: Any, run: str, latest: int) -> None:
    for part in _parts(model):
        seen = _seen.setdefault(part, {})
        seen[run] = max(seen.get(run, 0), latest)  # A copy of the directory may lag behind.


def check(model: Any, directory: Directory, run: str, latest: int, *, prunes: bool) -> None:
    """Raises unless the model may add a version after `latest`."""
    seen = max(_seen.get(part, {}).get(run, 0) for part in _parts(model))
    if 0 < seen < latest:
        raise StateError(
            f"another writer has added version {latest} to {directory} since this model last "
            "saved or loaded there; give each its own directory, or lt.load it first"
        )
    if prunes and latest and not seen:
        raise StateError(
            f"keep would delete versions in {directory}, which this model has neither saved to "
            "nor loaded from; lt.load it first, choose another directory, or leave keep out"
        )


def _parts(model: Any) -> list[Any]:
    """Lists the model and its tables, by which it is recognised even inside a new container."""
    return [unwrapped(model), *tables(model).values()]
