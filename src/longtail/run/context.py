"""Saves and loads a run's side tables and histories, in a checkpoint directory of their own.

They are no part of the model: going back to a better model leaves them as they are.
"""

from collections.abc import Collection, Mapping
from typing import Any

from longtail import checkpoint
from longtail.checkpoint.directory import prune
from longtail.config.run import ResolvedConfig
from longtail.config.storage import StorageOptions
from longtail.data.context.records import RecordTable
from longtail.data.context.store import ContextStore
from longtail.errors import CheckpointError
from longtail.nn import EmbeddingBagCollection
from longtail.run.folder import RunFolder
from longtail.table.storage import size

_WRITTEN_ONCE = 32 << 20  # The memory of histories that a run writes, and itself never reads.


def new_store(
    config: ResolvedConfig, storage: StorageOptions, *, reads: bool = True
) -> ContextStore:
    """Makes a run's empty store. Unless it `reads` them, its histories are nearly all on disk."""
    memory = storage.beside(config.context)[1].memory
    history_memory = None if reads else _WRITTEN_ONCE
    budget = size("storage.memory", memory) if memory else None
    return ContextStore(config.spec, config.context, budget, storage.spill, history_memory)


def save(folder: RunFolder, tables: Mapping[str, RecordTable], place: str | None = None) -> int:
    """Adds a version, a delta where it can be, and returns its number."""
    with folder.writing():
        return checkpoint.save(place or folder.context, _holder(tables), delta=True)


def keep_only(folder: RunFolder, versions: Collection[int]) -> None:
    with folder.writing():
        prune(folder.context, keep=versions, written=max(versions))


def load(place: str, tables: Mapping[str, RecordTable], version: int | None = None) -> None:
    """Fills the tables with those of their names, by default from the newest version."""
    if not tables:
        return
    report = checkpoint.load(place, _holder(tables), version=version, strict=False)
    if report.new:
        raise CheckpointError(f"{place} lacks the {report.new[0]}; undo any edit to the config")
    for table in tables.values():
        table.enforce_budget()


def _holder(tables: Mapping[str, RecordTable]) -> Any:
    return EmbeddingBagCollection({name: each.table for name, each in tables.items()})
