"""Puts a model's tables into the storage tiers of its run, and keeps them within their budget."""

import os
import tempfile
from collections.abc import Iterable, Iterator

from longtail.config.storage import StorageOptions
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.files import PathLike, locate
from longtail.models.lookups import tables_behind
from longtail.models.recommender import Recommender
from longtail.table.budget import Budget
from longtail.table.spiller import Spiller
from longtail.table.state import state_of
from longtail.table.storage import Disk, Memory
from longtail.wording import suggest


class Storage:
    """Puts a model's tables into their tiers. Those with none spill when memory runs short.

    With no `options`, all stay in memory, as a worker's copies of rows must.
    """

    def __init__(self, options: StorageOptions | None, model: Recommender, run: PathLike) -> None:
        watched = options and not options.memory
        options = options or StorageOptions()
        spill = self.spill = options.spill or _scratch_folder(run)
        behind = [(name, table) for name in model.features for table in model.tables_of(name)]
        owners = list(dict(behind))
        for name in options.features.keys() - owners:
            raise InvalidValueError(
                f"storage.features names {name!r}, which has no table of its own; "
                f"{suggest(name, owners)}"
            )
        shared = []
        for name, table in behind:
            tiers = options.features.get(name, options.tiers)
            if tiers:
                state_of(table).store_in(tier.build(spill) for tier in tiers)
            if all(tier.kind == "device" for tier in tiers):
                shared.append(table)
        self._budget = (
            Budget(shared, Memory(options.memory), Disk(spill)) if options.memory else None
        )
        self.spiller = Spiller(shared if watched else [], Disk(spill))
        self._reads = [
            (model.features.index(read.feature), table)
            for read in model.reads()
            for table in tables_behind(read.lookup)
            if model.schema.tasks  # A next-item model's batches do not have the rows that it reads.
        ]

    def enforce_budget(self) -> None:
        """Spills rows until the tables fit the memory limit."""
        (self._budget or self.spiller).enforce_budget()

    def within_budget(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches through `prefetching`, and enforces the budget before each."""
        for batch in self.prefetching(batches):
            self.enforce_budget()
            yield batch

    def prefetching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the same batches, each while the disk reads the rows of the next."""
        held: list[Batch] = []
        for coming in batches:
            for feature, table in self._reads:
                if isinstance(table.storage[-1], Disk):
                    table.prefetch(coming.bag(feature)[0])
            yield from held  # Even with no disk, so that ranks draw alike, whichever has spilled.
            held = [coming]
        yield from held


def _scratch_folder(run: PathLike) -> str:
    """Returns the run's folder, or the temporary one if that is at a URL or is read-only."""
    system, path = locate(run)
    usable = not system and (os.access(path, os.W_OK) or not os.path.exists(path))
    return path if usable else tempfile.gettempdir()
