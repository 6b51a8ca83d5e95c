"""Cuts a run's data into work items, and reads an item as batches."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator
from typing import Self

from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.batch import Batch
from longtail.data.epochs import Epochs
from longtail.data.holdout import MOST_ROWS, Holdout
from longtail.data.packing import pack
from longtail.data.shuffle import RowCache
from longtail.distributed import link
from longtail.distributed.queue import Lot, WorkItem, WorkQueue
from longtail.distributed.servers.cluster import library
from longtail.errors import InvalidValueError
from longtail.run.fingerprints import Frames
from longtail.run.folder import RunFolder
from longtail.run.start import RunStart
from longtail.training.inputs.context import Completing, Replay
from longtail.training.inputs.dataset import Dataset
from longtail.training.launcher import Launch

_ITEMS_PER_WORKER = 4  # In an epoch, at the least, if the data allows.
_FEWEST_BATCHES_PER_LOT, _FEWEST_BATCHES_PER_SLICE = 16, 2
_CACHED_LOTS = 8


@dataclasses.dataclass(frozen=True)
class BatchRecipe:
    """All that a worker needs to make batches. Each lot holds out rows of its own."""

    config: ResolvedConfig
    holdout_rule: Holdout
    copies: tuple[int, ...] = ()

    def completing(self, run: str) -> Completing:
        """Loads the run's side tables, and reads all the events, as resuming does."""
        config = self.config
        if not config.context:
            return None
        source = config.data.open(config.data.train).without(self.copies)
        return Replay.resume(config, RunFolder(run)).completing(config.completion, source)

    def epochs(self, complete: Completing, number: int, lot: Lot, *, cache: bool) -> Epochs:
        data = self.config.data
        return Epochs(
            data.open([piece.opened() for piece in lot]),
            self.config.completion.spec,
            data.targets,
            texts=self.config.texts,
            shuffle_rows=data.shuffle_rows,
            cache=cache,
            prefetch=data.prefetch,
            holdout_rule=dataclasses.replace(self.holdout_rule, seed=self.config.seed + number),
            complete=complete,
        )


class ItemReader:
    """Reads work items as batches. A sliced lot is parsed once and cached.

    A slice is a run of its lot's shuffled batches.
    """

    def __init__(self, recipe: BatchRecipe, run: str = "") -> None:
        self._config = recipe.config
        self._epochs = functools.lru_cache(_CACHED_LOTS)(
            functools.partial(recipe.epochs, recipe.completing(run))
        )

    def batches(self, item: WorkItem) -> Generator[Batch]:
        """Yields an item's batches after its `progress`. They are the same for any worker."""
        (share, shares), size = item.slice, self._config.train.batch_size
        lot = item.number // shares
        epochs, first, count = self._epochs(lot, item.pieces, cache=shares > 1), item.progress, None
        if shares > 1:
            epochs.prepare()
            total = math.ceil((epochs.rows or 0) / size)
            first += total * share // shares
            count = total * (share + 1) // shares - first
        seed = (self._config.seed, item.epoch, *([lot] if lot else []))
        with contextlib.closing(epochs.batches(size, seed, first)) as batches:
            yield from itertools.islice(batches, count)


class QueuedDataset(Dataset):
    """A dataset whose training rows the workers read. This process only surveys them."""

    _caches = False

    @classmethod
    def start(cls, config: RunConfig, source: ResolvedConfig | None, launch: Launch) -> Self:
        _check_can_start(launch.frames)
        return super().start(config, source, launch)

    @classmethod
    def resume(cls, config: RunConfig, start: RunStart, launch: Launch) -> Self:
        _check_can_start(launch.frames)
        return super().resume(config, start, launch)

    @functools.cached_property
    def recipe(self) -> BatchRecipe:
        return BatchRecipe(self.config, self._train.holdout_rule, self.split.copies)

    @functools.cached_property
    def queue(self) -> WorkQueue:
        """The queue of work items. A lot has about as many rows as a process shuffles together."""
        config, size = self.config, self.config.train.batch_size
        queue = WorkQueue(
            self._source,
            epochs=config.train.epochs,
            shuffle=config.data.shuffle_rows > 0,
            seed=config.seed,
            min_rows=max(config.data.shuffle_rows, _FEWEST_BATCHES_PER_LOT * size),
        )
        if config.data.cache and config.ray.workers > 1:
            wanted = math.ceil(_ITEMS_PER_WORKER * config.ray.workers / len(queue.lots))
            most = self.split.rows // (len(queue.lots) * _FEWEST_BATCHES_PER_SLICE * size)
            queue.slices = max(min(wanted, most), 1)
        return queue

    @functools.cached_property
    def _held(self) -> RowCache:
        if self.split.share in (0, 1):  # Then lots hold out what one pass over them all does.
            return super()._held
        held = RowCache(MOST_ROWS * 3 // 2)
        for lot in enumerate(self.queue.lots):
            epochs = self.recipe.epochs(self._train.complete, *lot, cache=False)
            for window in epochs.survey().held.windows(None):
                held.add(pack(window.batch()))
        return held


def _check_can_start(frames: Frames) -> None:
    if frames.train:
        raise InvalidValueError(
            "with Ray, each worker reads the training data itself; write the frame as Parquet"
        )
    if link.launched_ranks() > 1:
        raise InvalidValueError("--ray starts its own workers; run it without torchrun")
    library()
