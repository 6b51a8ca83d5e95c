"""Works out which columns, lookups and networks some outputs need, and feeds those networks."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.bundle.layout import Layout
from longtail.data.batch import Batch
from longtail.data.context.completion import Completion, KeyCounts, Stores
from longtail.data.features import Cross, FeatureSpec, IdList, column_of
from longtail.data.features.encoder import Encoder
from longtail.errors import InvalidValueError
from longtail.serving.columns import PartlyGiven
from longtail.serving.feeding import Allocator, Columns, Feeder, Tensors, allocator, id_features
from longtail.serving.stores.base import View
from longtail.wording import suggest

Multiplying = dict[str, list[Encoder]]
"""By feature, the lists whose lengths multiply in it."""

_CACHED = 64


class _Split(NamedTuple):
    """The work for one choice of shared columns. A tensor is marked if it needs only one row."""

    completions: list[Completion]
    feeders: list[Feeder]
    tensors: list[tuple[str, Allocator, bool]]


class Route:
    """The plan for computing one set of outputs.

    Args:
        carried: Those of `Routes.optional` that the rows have.
        partly: Those of them that can be looked up, and that only some rows have.

    Attributes:
        features: Those that it encodes: the ones that it needs, or with `whole`, all.
        sent: Those of them that are not looked up.
    """

    def __init__(
        self,
        layout: Layout,
        outputs: Sequence[str],
        carried: Collection[str] = (),
        partly: Collection[str] = (),
        *,
        whole: bool = False,
    ) -> None:
        for name in outputs:
            if name not in layout.outputs:
                raise InvalidValueError(
                    f"the model has no output {name[:200]!r}; {suggest(name[:200], layout.outputs)}"
                )
        self._layout = layout
        self.outputs = {name: layout.outputs[name] for name in outputs}
        self.networks = _networks_for(layout, {output.tensor for output in self.outputs.values()})
        self._tensors = {n: t for i in self.networks for n, t in layout.networks[i].tensors.items()}
        used = {feature for tensor in self._tensors.values() for feature in tensor.features}
        self.features = tuple(name for name in layout.spec.features if whole or name in used)
        self._completing = partial(Completion, layout.spec, layout.context, carried, partly=partly)
        self._partly = partly
        self.completion = plan = self._completing(self.features)
        self.sent = tuple(name for name in self.features if not plan.is_looked_up(name))
        time = [name for name in (plan.clock.columns if plan.clock else ()) if name in carried]
        self._clock = Encoder(plan.clock.compile) if plan.clock and time else None
        self._reads = {n: plan.reads([n]) + time * plan.is_timed(n) for n in self.features}
        self.columns = list(dict.fromkeys(plan.columns + time))
        self.multiplying = multiplying(layout.spec, self.features, self.columns)
        self._needed = frozenset(self.columns)
        self._split = lru_cache(_CACHED)(self._make_split)

    def sizes(self, columns: Columns) -> tuple[int, tuple[bool, ...] | None]:
        """Count the rows, and flag the columns that they all share, if there are any."""
        try:
            if isinstance(columns, pa.RecordBatch) and self._needed.issubset(columns.schema.names):
                return len(columns), None
            lengths = list(map(len, map(columns.__getitem__, self.columns)))
        except KeyError:
            given = getattr(columns, "column_names", columns)
            missing = ", ".join(repr(name) for name in self.columns if name not in given)
            raise InvalidValueError(
                f"no values were given for {missing}; send null for a value that is missing"
            ) from None
        distinct = set(lengths)
        if len(distinct) == 1:
            return lengths[0], None
        first, *others = distinct - {1}
        if others:
            one, other = (self.columns[lengths.index(size)] for size in (first, others[0]))
            raise InvalidValueError(
                f"{one!r} has {first:,} values, but {other!r} has {others[0]:,}; "
                "give each column one value for each row, or one for all"
            )
        return first, tuple([length == 1 for length in lengths])

    def encode(
        self, columns: Columns, shared: tuple[bool, ...] | None, stores: Stores
    ) -> list[Batch]:
        """Encode one batch of all features, or one of the shared ones and one of the others."""
        batches, decimal = [], self._layout.reading.mark
        absent = {name: cast(PartlyGiven, columns[name]).absent for name in self._partly}
        for plan in self._split(shared).completions:
            batch = plan.spec.encode(columns, only=plan.only, decimal=decimal)
            if plan.clock and self._clock:
                times = self._clock(columns, decimal)[0].view(np.float64)
                batch = batch.repeated(len(times))
                batch = dataclasses.replace(batch, times=np.broadcast_to(times, len(batch)).copy())
            batches.append(plan.fill(batch, stores, absent))
        return batches

    def feed(
        self,
        batches: Sequence[Batch],
        shared: tuple[bool, ...] | None,
        view: View,
        counters: NDArray[np.int64] | None,
        max_positions: int | None,
    ) -> Tensors:
        _, feeders, tensors = self._split(shared)
        rows, longest = len(batches[-1]), max(map(Feeder.longest, feeders, batches))
        if max_positions and rows * longest > max_positions:
            raise InvalidValueError(
                f"{rows:,} rows with sequences of up to {longest:,} ids make over "
                f"{max_positions:,} positions; send fewer rows at a time"
            )
        out = {name: make(1 if once else rows, longest) for name, make, once in tensors}
        for feeder, batch in zip(feeders, batches, strict=True):
            feeder.fill(batch, view, out, counters)
        return out

    def _make_split(self, shared: tuple[bool, ...] | None) -> _Split:
        single = {name for name, one in zip(self.columns, shared or (), strict=False) if one}
        common = tuple(name for name in self.features if single.issuperset(self._reads[name]))
        varying = tuple(name for name in self.features if name not in common)
        tensors: list[tuple[str, Allocator, bool]] = []
        given_once: set[str] = set()
        for network in (self._layout.networks[i] for i in self.networks):
            features = {name for tensor in network.tensors.values() for name in tensor.features}
            once = features.isdisjoint(varying) and given_once.issuperset(network.takes)
            given_once.update(network.gives if once else ())
            tensors += [(name, allocator(tensor), once) for name, tensor in network.tensors.items()]
        groups = [some for some in (common, varying) if some]
        feeders = [Feeder(self._layout, self._tensors, some) for some in groups]
        return _Split(list(map(self._completing, groups)), feeders, tensors)


class Routes:
    """A layout's routes, made on first use, and its counts of ids.

    Attributes:
        required: The plan for rows that leave out all that can be looked up.
        optional: The columns that rows may leave out: those that are looked up, and the time.
        columns: All that may be read.
        keys: For each join, the keys that were looked up, and those with no record.
        counters: (len(counted), 2): each feature's ids that were looked up, and those with no row.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.defaults = tuple(name for name, output in layout.outputs.items() if output.default)
        self.required = Completion(layout.spec, layout.context, only=layout.spec.features)
        time = self.required.clock.columns if self.required.clock else []
        self.optional = frozenset([*layout.context.columns, *time])
        self.columns = self.optional.union(layout.spec.columns, self.required.columns)
        self.keys = KeyCounts(len(layout.context.joins))
        self.counted = id_features(layout)
        self.counters = np.zeros((len(self.counted), 2), np.int64)
        self.to = lru_cache(_CACHED)(partial(Route, layout))


def _networks_for(layout: Layout, wanted: set[str]) -> list[int]:
    needed: list[int] = []
    for number, network in reversed(list(enumerate(layout.networks))):
        if wanted.intersection(network.gives):
            wanted = wanted.union(network.takes)
            needed.insert(0, number)
    return needed


def multiplying(spec: FeatureSpec, features: tuple[str, ...], sent: Collection[str]) -> Multiplying:
    """Find the features that can make far more keys than a request holds.

    They are crosses of lists, and lists that a column of weights can repeat for every row.
    """
    found: Multiplying = {}
    for name in features:
        feature = spec.features[name]
        parts = feature.columns if isinstance(feature, Cross) else ()
        for part in [name] if isinstance(feature, IdList) and feature.weights else parts:
            if isinstance(one := spec.features.get(part), IdList) and column_of(part, one) in sent:
                found.setdefault(name, []).append(_alone(column_of(part, one), one))
    return found


def _alone(column: str, feature: IdList) -> Encoder:
    """Make a list's encoder without its column of weights, so that a shared list is read once."""
    unweighted = feature.model_copy(update={"weights": None})
    return Encoder(lambda position: [unweighted.compile(position(column), position)])


def check_keys(features: Multiplying, columns: Columns, rows: int, most: int) -> None:
    """Refuse a request in which one of these features would have over `most` keys."""
    for name, lists in features.items():
        keys = np.ones(rows)
        for encoder in lists:
            keys *= np.diff(encoder(columns)[1])
        if keys.sum() > most:
            raise InvalidValueError(
                f"the feature {name!r} would have {keys.sum():,.0f} ids, but a request may make "
                f"{most:,}; send fewer rows or shorter lists"
            )
