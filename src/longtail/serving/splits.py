"""Feeds the networks for one choice of shared columns, with each feature as often as it varies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.layout import Layout, Tensor
from longtail.data.batch import Batch
from longtail.data.context.completion import Completion, KeyCounts, Stores
from longtail.data.context.records import Mask
from longtail.data.context.spec import key_feature
from longtail.data.features.encoder import Encoder
from longtail.errors import InvalidValueError
from longtail.serving.dense.networks import Bound
from longtail.serving.feeding import Columns, Feeder, Tensors, allocator, id_features
from longtail.serving.items import ItemCache
from longtail.serving.scopes import Scope, Sharing
from longtail.serving.stores.base import View

Counters = NDArray[np.int64]


class Split:
    """The work for one kind of request.

    Args:
        completing: Plans how to encode and complete some features.
        clock: Reads the rows' times, if they have any that matter.
        key: The column that decides the features of `sharing.item`.

    Attributes:
        items: Feeds those features, if there are any. The rest of this class leaves them out.
    """

    def __init__(
        self,
        layout: Layout,
        sharing: Sharing,
        features: Sequence[str],
        completing: Callable[[tuple[str, ...]], Completion],
        clock: Encoder | None,
        key: str = "",
    ) -> None:
        self.sharing, self._clock, self._decimal = sharing, clock, layout.reading.mark
        parts = [part for some in sharing.parts(layout).values() for part in some]
        tensors = {part.name: part.tensor for part in parts}
        groups = {
            scope: tuple(n for n in features if sharing.scope_of(n) == scope)
            for scope in Scope.__members__.values()
        }
        own = [groups[scope] for scope in (Scope.SHARED, Scope.ROW) if groups[scope]]
        self._completions = list(map(completing, own))
        self._feeders = [Feeder(layout, tensors, some) for some in own]
        self._tensors = [
            (part.name, allocator(part.tensor), part.scope == Scope.SHARED)
            for part in parts
            if part.scope != Scope.ITEM
        ]
        self.items: Items | None = None
        if sharing.item:
            counted = completing(groups[Scope.ROW]).joins if groups[Scope.ROW] else []
            fed = {part.name: part.tensor for part in parts if part.scope == Scope.ITEM}
            self.items = Items(layout, fed, completing(groups[Scope.ITEM]), key, counted)

    def encode(self, columns: Columns, stores: Stores, absent: Mapping[str, Mask]) -> list[Batch]:
        """Encodes a batch of the shared features and one of the others, where there are any."""
        batches = []
        for plan in self._completions:
            batch = plan.spec.encode(columns, only=plan.only, decimal=self._decimal)
            if plan.clock and self._clock:
                times = self._clock(columns, self._decimal)[0].view(np.float64)
                batch = batch.repeated(len(times))
                batch = dataclasses.replace(batch, times=np.broadcast_to(times, len(batch)).copy())
            batches.append(plan.fill(batch, stores, absent))
        return batches

    def feed(
        self,
        batches: Sequence[Batch],
        rows: int,
        view: View,
        counters: Counters | None = None,
        max_positions: int | None = None,
    ) -> Tensors:
        """Looks the batches up. A tensor has `rows` rows, or one that they all share."""
        longest = max(map(Feeder.longest, self._feeders, batches), default=1)
        if max_positions and rows * longest > max_positions:
            raise InvalidValueError(
                f"{rows:,} rows with sequences of up to {longest:,} ids make over "
                f"{max_positions:,} positions; send fewer rows at a time"
            )
        out = {name: make(1 if once else rows, longest) for name, make, once in self._tensors}
        for feeder, batch in zip(self._feeders, batches, strict=True):
            feeder.fill(batch, view, out, counters)
        return out


class _Known(KeyCounts):
    """By join, the rows that it has a record for."""

    def __init__(self) -> None:
        self.rows: dict[int, Mask] = {}

    def add(self, join: int, known: Mask) -> None:
        self.rows[join] = known


class Items:
    """Gives what a network makes of each row's item, from a cache where it can.

    A cached row goes on with what its lookups would add to the counts of keys and of ids.

    Args:
        counted: The joins whose keys are counted elsewhere.
    """

    def __init__(
        self,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        plan: Completion,
        key: str,
        counted: Sequence[int],
    ) -> None:
        self._plan, self._key, self._decimal = plan, key, layout.reading.mark
        self._bag = list(plan.only or ()).index(key_feature(key))
        self._feeder = Feeder(layout, tensors, tuple(plan.names))
        self._tensors = {name: allocator(tensor) for name, tensor in tensors.items()}
        self._joins = [join for join in plan.joins if join not in counted]
        ids = id_features(layout)
        self._pairs = len(ids)
        self._places = [
            2 * i + j for i, name in enumerate(ids) if name in plan.names for j in (0, 1)
        ]

    def rows(
        self,
        columns: Columns,
        sharing: Sharing,
        network: Bound,
        cache: ItemCache,
        view: View,
        stores: Stores,
        counters: Counters | None,
    ) -> NDArray[np.float32]:
        batch = self._plan.spec.encode(columns, only=self._plan.only, decimal=self._decimal)
        bounds = batch.bounds(self._bag)
        keys, width = batch.keys[bounds[0] : bounds[-1]], network.width
        compute = partial(self._compute, batch, network, view, stores)
        if len(keys) == len(batch):
            every = width + len(self._joins) + len(self._places)
            rows = cache.rows((sharing, self._key, *self._joins), keys, every, compute)
        else:  # A missing item has no key to be kept by.
            rows = cache.stamped(compute(np.arange(len(batch))))
        if stores.counts:
            for column, join in enumerate(self._joins, width):
                stores.counts.add(join, rows[:, column] != 0)
        if counters is not None:
            _core.serving.add_counts(rows, width + len(self._joins), self._places, counters)
        return rows

    def _compute(
        self, batch: Batch, network: Bound, view: View, stores: Stores, some: NDArray[np.intp]
    ) -> list[NDArray[Any]]:
        known, rows = _Known(), len(some)
        batch = self._plan.fill(batch.take(some), stores._replace(counts=known))
        tensors = {name: make(rows, 1) for name, make in self._tensors.items()}
        counts = np.zeros((rows, self._pairs, 2), np.int64)
        self._feeder.fill(batch, view, tensors, counts)
        made = [one.reshape(rows, -1) for one in (network.items(tensors) if network.items else ())]
        made += [known.rows[join][:, None] for join in self._joins]
        return [*made, counts.reshape(rows, -1)[:, self._places]]
