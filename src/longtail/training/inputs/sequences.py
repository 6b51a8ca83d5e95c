"""Events with no label, as whole sequences to train on and as single ones to validate on."""

import dataclasses
import functools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from longtail.config.resolve import for_events
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch, Ints, offsets_of
from longtail.data.context import events
from longtail.data.context.catalogue import Bags
from longtail.data.context.events import EventFile, Past, Windows
from longtail.data.context.spec import HISTORY, MOST_SEEN, key_feature
from longtail.data.prefetch import ahead
from longtail.errors import InvalidValueError
from longtail.run.start import Split
from longtail.table.keys import KeyArray
from longtail.training.inputs.dataset import Dataset

_MOST_QUERIES, _QUERIES_AT_ONCE = 10_000, 2048  # Each is scored against every item.
_EVENTS_AT_ONCE = 1 << 16


class Sequences(Dataset):
    """A dataset whose rows are runs of one user's events: a history, and the item after it."""

    _completes = False

    def _settled(self, split: Split) -> tuple[Split, ResolvedConfig]:
        catalogue, bag = self.store.catalogue, self._train.spec.keyed.index(self._item)
        assert catalogue
        for batch in self._train.batches(_EVENTS_AT_ONCE, ()):
            catalogue.add(batch, bag)
        for batch in super().held_out():
            catalogue.add(batch, bag, events=0)
        if not (rows := len(self._windows.users)):
            raise InvalidValueError(f"no row of {self._source} has a user, an item and a time")
        items = int(np.count_nonzero(catalogue.arrays[1]))
        self._asked = for_events(self._asked, rows, self._trained.size, items)
        return super()._settled(split.model_copy(update={"rows": rows}))

    def epoch(self, number: int, skip: int = 0) -> Generator[Batch]:
        pasts: list[Past] = [*self._replay.pasts(), self._trained]
        yield from ahead(self._drawn(pasts, self._windows, number, skip), self.config.data.prefetch)

    def held_out(self) -> Iterator[Batch]:
        plan, targets = self.config.completion, self.config.data.targets
        held = EventFile(plan.happened(batch, targets) for batch in super().held_out())
        pasts: list[Past] = [*self._replay.pasts(), self._trained, held]
        return self._drawn(pasts, held.windows(self._length + 1), 0, 0)

    def validation(self) -> Iterable[Batch]:
        """Yields an even sample of the events, each with all that its user had seen before."""
        pasts = self._replay.pasts(*filter(None, (self._source, self._valid)))
        for rows in self._queries:
            users, offsets, _ = rows.bag(self._valid_bag(self.config.data.user))
            seen = events.items_before(pasts, users, offsets, rows.times, MOST_SEEN)
            yield _batch(
                self.config, (users, offsets), seen, rows.bag(self._valid_bag(self._item))[:2]
            )

    @property
    def _item(self) -> str:
        assert self.config.data.item
        return self.config.data.item

    @property
    def _length(self) -> int:
        return int(getattr(self.config.features[HISTORY], "max_length"))  # noqa: B009

    def _valid_bag(self, column: str | None) -> int:
        return (self._validation or self._train).spec.keyed.index(key_feature(str(column)))

    @functools.cached_property
    def _queries(self) -> list[Batch]:
        rows = self._valid.estimate_rows() if self._valid else sum(map(len, self._in_memory))
        every = math.ceil(max(rows, 1) / _MOST_QUERIES)
        parts = [dataclasses.replace(part, texts=None)[::every] for part in super().validation()]
        return list(Batch.concatenate(parts).split(_QUERIES_AT_ONCE)) if parts else []

    @functools.cached_property
    def _trained(self) -> EventFile:
        plan, targets = self.config.completion, self.config.data.targets
        return EventFile(
            plan.happened(rows, targets) for rows in self._train.batches(_EVENTS_AT_ONCE, ())
        )

    @functools.cached_property
    def _windows(self) -> Windows:
        return self._trained.windows(self._length + 1)

    def _drawn(
        self, pasts: Sequence[Past], windows: Windows, epoch: int, skip: int
    ) -> Iterator[Batch]:
        seed, size, length = self.config.seed, self.config.train.batch_size, self._length + 1
        order = np.random.default_rng([seed, epoch]).permutation(len(windows.users))
        for number, rows in enumerate(np.array_split(order, max(math.ceil(len(order) / size), 1))):
            if number < skip or not len(rows):
                continue
            users, times, tied = windows.users[rows], windows.times[rows], windows.tied[rows]
            pairs, firsts, ends = events.histories(pasts, users, times, length + int(tied.max()))
            sizes = np.minimum(ends - tied - firsts, length)
            owners, stops = np.arange(len(rows)).repeat(sizes), sizes.cumsum()
            pairs = pairs[np.arange(stops[-1]) + (ends - tied - stops)[owners]]
            # Events of one time have no order to learn.
            lots = np.random.default_rng([seed, epoch, number]).random(len(pairs))
            items = pairs[np.lexsort((lots, pairs[:, 0].view(np.float64), owners)), 1]
            yield rows_of(self.config, users, items, offsets_of(sizes))


def rows_of(config: ResolvedConfig, users: KeyArray, items: KeyArray, offsets: Ints) -> Batch:
    """Makes a row of each user's items: the last, and those before it as the history."""
    each, lasts = np.arange(len(users) + 1), offsets[1:] - 1
    history = np.delete(items, lasts), offsets - each
    return _batch(config, (users, each), history, (items[lasts], each))


def _batch(config: ResolvedConfig, users: Bags, history: Bags, following: Bags) -> Batch:
    """Makes rows of the model's features, of which all others are empty."""
    none = history[0][:0], np.zeros_like(history[1])
    given = {config.data.user: users, HISTORY: history, config.data.item: following}
    bags = [given.get(name, none) for name in config.spec.keyed]
    offsets = offsets_of(np.concatenate([np.diff(bounds) for _, bounds in bags]))
    nothing = np.empty((len(history[1]) - 1, 0), np.float32)
    return Batch(np.concatenate([keys for keys, _ in bags]), offsets, nothing, nothing)
