"""Works out which columns, lookups and networks some outputs need."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from longtail.bundle.layout import Layout
from longtail.data.context.completion import Completion, KeyCounts
from longtail.data.features import Cross, FeatureSpec, Id, IdList, column_of
from longtail.data.features.encoder import Encoder
from longtail.errors import InvalidValueError
from longtail.serving.feeding import Columns, id_features
from longtail.serving.items import ItemRows
from longtail.serving.scopes import Sharing, is_divisible
from longtail.serving.splits import Split
from longtail.wording import suggest

Multiplying = dict[str, list[Encoder]]
"""By feature, the lists whose lengths multiply in it."""

_CACHED = 64


class Route:
    """The plan for computing one set of outputs.

    Args:
        carried: Those of `Routes.optional` that the rows have.
        partly: Those of them that can be looked up, and that only some rows have.

    Attributes:
        features: Those that it encodes: the ones that it needs, or with `whole`, all.
        sent: Those of them that are not looked up.
        wanted: The networks' tensors that hold the outputs.
        split: Gives the work for rows whose columns are shared as `sizes` says.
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
        self.wanted = tuple(sorted({output.tensor for output in self.outputs.values()}))
        self._tensors = layout.tensors_for(self.wanted)
        used = {feature for tensor in self._tensors.values() for feature in tensor.features}
        self.features = tuple(name for name in layout.spec.features if whole or name in used)
        self._completing = partial(Completion, layout.spec, layout.context, carried, partly=partly)
        self.completion = plan = self._completing(self.features)
        self.sent = tuple(name for name in self.features if not plan.is_looked_up(name))
        time = [name for name in (plan.clock.columns if plan.clock else ()) if name in carried]
        self._clock = Encoder(plan.clock.compile) if plan.clock and time else None
        self._reads = {n: plan.reads([n]) + time * plan.is_timed(n) for n in self.features}
        self.columns = list(dict.fromkeys(plan.columns + time))
        self.multiplying = multiplying(layout.spec, self.features, self.columns)
        self._needed = frozenset(self.columns)
        self.split = lru_cache(_CACHED)(self._make_split)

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

    def _make_split(self, shared: tuple[bool, ...] | None) -> Split:
        single = {name for name, one in zip(self.columns, shared or (), strict=False) if one}
        common = frozenset(name for name in self.features if single.issuperset(self._reads[name]))
        keys = [
            join.key for join in self._layout.context.joins if common and join.key not in single
        ]
        key, item = max(
            ((key, self._decided_by(key)) for key in keys),
            key=lambda pair: len(pair[1]),
            default=("", frozenset[str]()),
        )
        sharing = Sharing(self.wanted, common, item)
        return Split(self._layout, sharing, self.features, self._completing, self._clock, key)

    def _decided_by(self, key: str) -> frozenset[str]:
        """Finds the features whose part of a network can be kept by a joined column's key."""
        whole = {f for one in self._tensors.values() if not is_divisible(one) for f in one.features}
        found = []
        for name in self.features:
            if self._reads[name] == [key] and name not in whole:
                plan = self._completing([name])
                if all(isinstance(plan.spec.features[one], Id) for one in plan.only or ()):
                    found.append(name)
        return frozenset(found if any(map(self.completion.is_looked_up, found)) else ())


class Routes:
    """A layout's routes, made on first use, and its counts of ids.

    Attributes:
        required: The plan for rows that leave out all that can be looked up.
        optional: The columns that rows may leave out: those that are looked up, and the time.
        columns: All that may be read.
        keys: For each join, the keys that were looked up, and those with no record.
        counters: (len(counted), 2): each feature's ids that were looked up, and those with no row.
        items: Where the versions of this layout keep their items' rows.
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
        self.items = ItemRows()
        self.to = lru_cache(_CACHED)(partial(Route, layout))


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
