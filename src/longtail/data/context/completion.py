"""Completes encoded rows with the features that are looked up. Training and serving share it."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from longtail.data.batch import Batch, Ints, offsets_of
from longtail.data.context import events
from longtail.data.context.events import Happened, Past
from longtail.data.context.records import Mask, Pages
from longtail.data.context.sides import SideRows
from longtail.data.context.spec import HISTORY, ContextSpec, key_feature, parts_of, riding
from longtail.data.context.stitching import Place, Stitcher, either, places_in
from longtail.data.features import Cross, Feature, FeatureSpec, IdList, Targets
from longtail.data.kinds import GAP
from longtail.errors import InvalidValueError
from longtail.table.keys import KeyArray
from longtail.wording import listed


class KeyCounts:
    """For each join, how many rows were looked up, and how many of them it had no record for."""

    def __init__(self, joins: int) -> None:
        self.each, self._lock = np.zeros((joins, 2), np.int64), threading.Lock()

    def add(self, join: int, known: Mask) -> None:
        with self._lock:
            self.each[join, 0] += len(known)
            self.each[join, 1] += len(known) - np.count_nonzero(known)

    def by_key(self, context: ContextSpec) -> dict[str, list[int]]:
        """The two counts of each column that is joined on, over all its tables."""
        keys = np.array([join.key for join in context.joins], object)
        return {key: self.each[keys == key].sum(axis=0).tolist() for key in keys}


class Stores(NamedTuple):
    """Where to look: each join's records, and all the places that have users' events."""

    sides: Sequence[Pages] = ()
    pasts: Sequence[Past] = ()
    counts: KeyCounts | None = None
    catalogue: Pages | None = None


class _Found(NamedTuple):
    """The batches so far. The first is of the rows' own features."""

    batches: list[Batch]
    stores: Stores
    absent: Mapping[str, Mask]


_Step = Callable[[_Found], Batch]


class Completion:
    """The way to a batch of a model's features, or of `only` some, from rows with some columns.

    Encode the rows with `spec` and `only`, and with their times if they have any. Then `fill`.

    Args:
        carried: the columns that could be looked up, but that the rows have themselves.
        partly: those that only some rows have. The other rows look them up.

    Attributes:
        columns: the raw columns that the rows need.
        clock: what reads the rows' times, if the history is looked up.
        joins: the numbers of those that are read.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        context: ContextSpec,
        carried: Collection[str] = (),
        only: Collection[str] | None = None,
        partly: Collection[str] = (),
    ) -> None:
        self.names = [name for name in spec.features if only is None or name in only]
        self.context, self._model = context, spec
        self.clock: Targets | None = None
        self.spec, self.only, self._every = spec, only, spec
        self.joins: list[int] = []
        self._steps: list[_Step] = []
        self._needs: dict[str, list[str]] = {}
        self._both: set[str] = set()  # Features that are looked up, and that some rows have.
        if context:
            absent = frozenset(context.columns).difference(carried).union(partly)
            self._plan(absent, frozenset(partly), only is None)
        self.columns = self.reads(self.names) if self.only is not None else self.spec.columns

    def reads(self, names: Iterable[str]) -> list[str]:
        """The raw columns that some features depend on, but for the time."""
        read = {column for name in self._own(names) for column in self._every.columns_of(name)}
        return [column for column in self.spec.columns if column in read]

    def is_looked_up(self, name: str) -> bool:
        return name in self._needs

    def is_timed(self, name: str) -> bool:
        """Whether a feature depends on the row's time, by way of the history."""
        return HISTORY in self._needs and HISTORY in self._with_needs([name])

    def fill(self, batch: Batch, stores: Stores, absent: Mapping[str, Mask] | None = None) -> Batch:
        """Turns a batch of the rows' own features into one of the model's.

        `absent` marks, for each column that is `partly` there, the rows that lack it.
        """
        if not self.context:
            return batch
        if not len(batch):
            return dataclasses.replace(batch, numbers=np.empty((0, self._width), np.float32))
        found = _Found([batch], stores, absent or {})
        for step in self._steps:
            found.batches.append(step(found))
        return self._stitch(found.batches)

    def happened(self, batch: Batch, targets: Targets) -> Happened:
        """The events among rows that are encoded with `spec`."""
        return happened(batch, self.spec, self.context, targets)

    def _plan(self, absent: frozenset[str], partly: frozenset[str], whole: bool) -> None:
        context, every = self.context, self.context.expanded(self._model)
        self._every, stored = every, context.stored(self._model)
        for join, side in zip(context.joins, stored, strict=True):
            for name in side.features:
                if lacking := [c for c in every.columns_of(name) if c in absent]:
                    _check_whole(name, every.columns_of(name), lacking)
                    self._needs[name] = [key_feature(join.key)]
        if context.history and HISTORY in absent:
            self._needs[HISTORY] = [key_feature(context.history.user)]
        self._needs |= {name: [HISTORY] for name in context.lists[1:] if name in absent}
        self._both = {name for name in self._needs if partly.issuperset(every.columns_of(name))}
        crosses = context.crosses(self._model)
        self._needs |= {name: [n for n, _ in parts_of(self._model, name)] for name in crosses}

        history = context.history
        keys = [key_feature(history.user), key_feature(history.item)] if history else []
        own = self._own([*self._model.features, *keys])
        self.spec = FeatureSpec(features={n: f for n, f in every.features.items() if n in own})
        needed = own | self._needs.keys() if whole else self._with_needs(self.names)
        self.only = None if whole else [name for name in self.spec.features if name in needed]
        self._where = places_in(0, {n: f for n, f in self.spec.features.items() if n in needed})
        wanted = needed & self._needs.keys()
        for number, side in enumerate(stored):
            if names := wanted & side.features.keys():
                self.joins.append(number)
                self._add(functools.partial(self._joined, number), side.features, names)
        self._sides = list(map(SideRows, stored, context.joins))
        if history and HISTORY in wanted:
            self.clock = history.clock
            self._add(self._history, {HISTORY: every.features[HISTORY]})
        riders = [name for name in history.ride_along if riding(name) in wanted] if history else []
        for number, side in enumerate(stored):
            if some := [name for name in riders if name in side.features]:
                step = functools.partial(self._riding, number, some)
                self._add(step, dict.fromkeys(map(riding, some), IdList()))
        for name in filter(wanted.__contains__, crosses):
            self._add(functools.partial(self._cross, name), {name: every.features[name]})
        self._width = sum(every.features[name].width for name in self.names)
        weighted = any(getattr(every.features[n], "weighted", False) for n in self.names)
        self._stitch = Stitcher([self._where[name] for name in self.names], weighted)

    def _add(
        self, step: _Step, gives: Mapping[str, Feature], used: Collection[str] | None = None
    ) -> None:
        self._steps.append(step)
        places = places_in(len(self._steps), gives)
        for name in gives if used is None else used:
            if name in self._both:
                self._steps.append(
                    functools.partial(self._sent_or, name, self._where[name], places[name])
                )
                places |= places_in(len(self._steps), {name: gives[name]})
            self._where[name] = places[name]

    def _own(self, names: Iterable[str]) -> set[str]:
        """The features that are encoded from the rows, in order to make these."""
        return self._with_needs(names) - (self._needs.keys() - self._both)

    def _with_needs(self, names: Iterable[str]) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._needs.get(name, ())
        return found

    def _bag(self, found: _Found, name: str) -> tuple[KeyArray, Ints]:
        batch, bag, _ = self._where[name]
        assert bag is not None
        return found.batches[batch].bag(bag)[:2]

    def _sent_or(self, name: str, sent: Place, stored: Place, found: _Found) -> Batch:
        lacking = np.any([found.absent[column] for column in self._every.columns_of(name)], axis=0)
        return either(found.batches, sent, stored, lacking)

    def _joined(self, number: int, found: _Found) -> Batch:
        keys, offsets = self._bag(found, key_feature(self.context.joins[number].key))
        batch, known = self._sides[number].read(found.stores.sides[number], keys, offsets)
        if found.stores.counts:
            found.stores.counts.add(number, known)
        return batch

    def _history(self, found: _Found) -> Batch:
        assert self.context.history
        users, offsets = self._bag(found, key_feature(self.context.history.user))
        length = getattr(self._every.features[HISTORY], "max_length")  # noqa: B009
        pasts, times = found.stores.pasts, found.batches[0].times
        lists = _lists(*events.items_before(pasts, users, offsets, times, length))
        return self._every.encode({HISTORY: lists}, only=[HISTORY])

    def _riding(self, number: int, names: Sequence[str], found: _Found) -> Batch:
        """Gives each item of the history its ids, or a gap, so that the lists run side by side."""
        (items, offsets), side = self._bag(found, HISTORY), self._sides[number]
        distinct, which = np.unique(items, return_inverse=True)
        batch = side.read(found.stores.sides[number], distinct)[0]
        keys = np.full((len(names), len(distinct)), GAP)
        for row, name in zip(keys, names if len(distinct) else (), strict=False):
            ids, bounds, _ = batch.bag(side.spec.keyed.index(name))
            row[np.diff(bounds) > 0] = ids
        bounds = offsets_of(np.tile(np.diff(offsets), len(names)))
        nothing = np.empty((len(offsets) - 1, 0), np.float32)
        return Batch(keys[:, which].ravel(), bounds, nothing, nothing)

    def _cross(self, name: str, found: _Found) -> Batch:
        parts = self._needs[name]
        lists = {part: _lists(*self._bag(found, part)) for part in parts}
        return _crossing(name, tuple(parts)).encode(lists, only=[name])


def happened(batch: Batch, spec: FeatureSpec, context: ContextSpec, targets: Targets) -> Happened:
    """Picks the rows with a user, an item and a time, whose first label, if binary, is 1."""
    assert context.history
    assert batch.times is not None
    names = map(key_feature, (context.history.user, context.history.item))
    bounds = [batch.bounds(spec.keyed.index(name)) for name in names]
    rows = np.isfinite(batch.times) & (np.diff(bounds) > 0).all(axis=0)
    if targets.labels and targets.labels[0] not in targets.regression:
        rows &= batch.labels[:, 0] == 1
    users, items = (batch.keys[each[:-1][rows]] for each in bounds)
    return users, batch.times[rows], items


def _check_whole(name: str, columns: Sequence[str], lacking: Sequence[str]) -> None:
    if len(lacking) < len(columns):
        raise InvalidValueError(
            f"the feature {name!r} reads {listed(columns)} together, and the rows lack "
            f"{listed(lacking)}; give all of them, or none"
        )


def _lists(keys: KeyArray, offsets: Ints) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, np.ascontiguousarray(keys))


@functools.cache
def _crossing(name: str, parts: tuple[str, ...]) -> FeatureSpec:
    return FeatureSpec(features={**dict.fromkeys(parts, IdList()), name: Cross(columns=parts)})
