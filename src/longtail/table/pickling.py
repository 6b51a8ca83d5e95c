"""A table as a versioned dict of plain values and arrays, which names no class of ours."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from longtail.errors import CheckpointError
from longtail.table import snapshot
from longtail.table.admission import Bloom, Counter
from longtail.table.eviction import Capacity, Idle, SmallNorm
from longtail.table.init import Constant, Normal, Uniform
from longtail.table.storage import Device, Disk, Mapped, Memory

if TYPE_CHECKING:
    from longtail.table.table import Table

FORMAT = 1

_POLICIES = (Normal, Uniform, Constant, Counter, Bloom, Idle, SmallNorm, Capacity)
_KINDS: dict[str, Any] = {k.__name__: k for k in (*_POLICIES, Device, Memory, Mapped, Disk)}


def state_of(table: Table) -> dict[str, Any]:
    settings = {name: _plain(value) for name, value in vars(table._options).items()}
    return {
        "format": FORMAT,
        "settings": settings | {"name": table._name},
        "path": table._path,
        "trainable": table.trainable,
        "local": table.local,
        "layout": dict(table._layout),
        "arrays": snapshot.dump(table),
    }


def arguments_of(state: dict[str, Any]) -> dict[str, Any]:
    """What to pass to the constructor, before `refill`."""
    if state["format"] > FORMAT:
        raise CheckpointError(
            f"a table was pickled in format {state['format']}, but this release reads up to "
            f"{FORMAT}; upgrade Longtail"
        )
    return {name: _rebuilt(value) for name, value in state["settings"].items()}


def refill(table: Table, state: dict[str, Any]) -> None:
    table._path, table._layout = state["path"], state["layout"]
    table.trainable, table.local = state["trainable"], state["local"]
    snapshot.commit([snapshot.restore(table, state["arrays"])])


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple):
        return [_plain(one) for one in setting]
    for name, kind in _KINDS.items():
        if isinstance(setting, kind):
            return {"kind": name} | asdict(setting)
    return setting


def _rebuilt(plain: Any) -> Any:
    if isinstance(plain, list):
        return [_rebuilt(one) for one in plain]
    if isinstance(plain, dict):
        return _KINDS[plain["kind"]](**{key: plain[key] for key in plain if key != "kind"})
    return plain
