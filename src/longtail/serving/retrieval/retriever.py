"""Recommends by ids as people write them: with stored histories, exclusions and filters."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.context import catalogue, events
from longtail.data.context.catalogue import Described, Name, one_each
from longtail.data.context.completion import Stores
from longtail.data.context.spec import MOST_SEEN, ContextSpec
from longtail.data.features import FeatureSpec, Id, Number
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.serving.retrieval.ranker import Query, Ranker
from longtail.table import checks
from longtail.table.keys import KeyArray
from longtail.wording import suggest

MOST_K = 10_000
NO_RETRIEVER = (
    "this model scores the rows that it is given, and cannot find items; train one that can with "
    "--user and --item, and no --label"
)

_MOST_IDS, _MOST_VALUES = 100_000, 1000
_Filter = Callable[[KeyArray], NDArray[np.bool_]]


class Recommendations(NamedTuple):
    """Items as the data wrote them, the best first, and their scores."""

    items: list[Name]
    scores: list[float]


class Retriever:
    """Answers from one model and its stores. Any number of threads may share it."""

    def __init__(
        self, ranker: Ranker, spec: FeatureSpec, context: ContextSpec, stores: Stores
    ) -> None:
        assert context.history
        self.ranker, self.user, self.item = ranker, context.history.user, context.history.item
        self._spec, self._context, self._stores = spec, context, stores

    def recommend(
        self,
        user: Any = None,
        *,
        history: Sequence[Any] | None = None,
        k: int = 10,
        exclude: Sequence[Any] = (),
        candidates: Sequence[Any] | None = None,
        where: Mapping[str, Any] | None = None,
        include_seen: bool = False,
    ) -> Recommendations:
        """Finds the best `k` items for a user, or for a `history`, which wins."""
        k, suits = checks.integer("k", k, 1, MOST_K), self._filter(where or {})
        users = _encoded("user", [user])
        seen = self.seen(*users)[0] if history is None else _ids("history", history, MOST_SEEN)
        (query,) = self.ranker.queries(seen, np.array([0, len(seen)]), one_each(*users))
        hidden = np.concatenate([_ids("exclude", exclude), seen[:0] if include_seen else seen])
        among = None if candidates is None else _ids("candidates", candidates)
        return self._best(query._replace(seen=hidden), k, among, suits)

    def recommend_all(
        self, users: KeyArray, offsets: Ints, k: int, include_seen: bool
    ) -> Iterator[Recommendations]:
        """Recommends to each bag of at most one user."""
        k = checks.integer("k", k, 1, MOST_K)
        for query in self.ranker.queries(*self.seen(users, offsets), one_each(users, offsets)):
            hidden = query.seen[:0] if include_seen else query.seen
            yield self._best(query._replace(seen=hidden), k, exact=True)

    def similar(self, item: Any, *, k: int = 10) -> Recommendations:
        """Finds the `k` other items whose vectors have the largest cosines with this one's."""
        k, units = checks.integer("k", k, 1, MOST_K), self.ranker.shelf.items.units
        vectors, known = units.vectors(key := _encoded("item", [item])[0])
        if not known.any():
            raise InvalidValueError(f"the model knows no {self.item} {str(item)[:200]!r}")
        return self._best(Query(units, vectors[0], key), k)

    def seen(
        self, users: KeyArray, offsets: Ints, times: Doubles | None = None, *more: events.Past
    ) -> tuple[KeyArray, Ints]:
        """Gives the items of each bag's user, oldest first, from before its time if it has one."""
        return events.items_before([*self._stores.pasts, *more], users, offsets, times, MOST_SEEN)

    def _best(
        self,
        query: Query,
        k: int,
        among: KeyArray | None = None,
        suits: _Filter | None = None,
        exact: bool = False,
    ) -> Recommendations:
        wanted = k
        while True:  # A filter reads records, so it is asked about no more items than it must be.
            keys, scores = query.rows.search(query.vector, wanted, query.seen, among, exact)
            kept = suits(keys) if suits and len(keys) else np.ones(len(keys), np.bool_)
            if kept.sum() >= k or len(keys) < wanted:
                assert self._stores.catalogue
                names = catalogue.names(self._stores.catalogue, keys[kept][:k])
                return Recommendations(names, scores[kept][:k].tolist())
            wanted *= 8

    def _filter(self, where: Mapping[str, Any]) -> _Filter | None:
        if not isinstance(where, Mapping):
            raise InvalidTypeError("`where` must map columns to values")
        if not where:
            return None
        (kinds, features), tests = self._filtered, []
        for column, given in where.items():
            if column not in kinds:
                raise InvalidValueError(
                    f"`where` names {str(column)[:200]!r}, which is no id, list or number of the "
                    f"items; {suggest(str(column)[:200], kinds)}"
                )
            values = list(given) if isinstance(given, list | tuple) else [given]
            if not 0 < len(values) <= _MOST_VALUES:
                raise InvalidValueError(
                    f"`where` needs 1 to {_MOST_VALUES:,} values for {column!r}"
                )
            asked = features.spec.encode({column: values}, only=[name := kinds[column]])
            tests.append(functools.partial(_matches, features.spec, name, asked))

        def suits(keys: KeyArray) -> NDArray[np.bool_]:
            batch = features(keys, self._stores)
            return np.asarray(np.all([test(batch) for test in tests], axis=0))

        return suits

    @functools.cached_property
    def _filtered(self) -> tuple[dict[str, str], Described]:
        """The name of each column's feature for `where`, and what reads those."""
        filters = self._context.filters(self._spec)
        spec = FeatureSpec(features={**self._spec.features, **dict(filters.values())})
        return {column: one[0] for column, one in filters.items()}, Described(spec, self._context)


def _matches(spec: FeatureSpec, name: str, asked: Batch, batch: Batch) -> NDArray[np.bool_]:
    """Marks the rows whose feature is one of the asked values, or as a list has one of them."""
    keys, offsets, _ = batch.bag(spec.keyed.index(name))
    if isinstance(spec.features[name], Number):
        return np.isin(keys[offsets[1:] - 1], asked.keys[asked.offsets[1:] - 1])
    hits = np.diff(np.append(0, np.isin(keys, asked.keys).cumsum())[offsets]) > 0
    return np.asarray(hits | (np.diff(offsets) == 0) & (np.diff(asked.offsets) == 0).any())


@functools.cache
def _reader(name: str) -> FeatureSpec:
    return FeatureSpec(features={name: Id()})


def _encoded(name: str, ids: Sequence[Any]) -> tuple[KeyArray, Ints]:
    batch = _reader(name).encode({name: list(ids)})
    return batch.keys, batch.offsets


def _ids(name: str, ids: Any, most: int = _MOST_IDS) -> KeyArray:
    if isinstance(ids, str | bytes | Mapping) or not hasattr(ids, "__len__"):
        raise InvalidTypeError(f"`{name}` must be a list of ids, not {type(ids).__name__}")
    if len(ids) > most:
        raise InvalidValueError(f"`{name}` has {len(ids):,} ids, but may have {most:,}")
    return _encoded(name, ids)[0] if len(ids) else np.empty(0, np.int64)
