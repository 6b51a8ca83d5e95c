"""Recommends by ids as people write them: with stored histories, exclusions and filters."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.context import catalogue, events
from longtail.data.context.catalogue import ItemFeatures, Name
from longtail.data.context.completion import Stores
from longtail.data.context.spec import MOST_SEEN, ContextSpec
from longtail.data.features import FeatureSpec, Id, IdList, Number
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
        if history is None:
            seen = self.seen(*_encoded("user", [user]))[0]
        else:
            seen = _ids("history", history, MOST_SEEN)
        (query,) = self.ranker.queries(seen, np.array([0, len(seen)]))
        places = self.ranker.shelf.items.places
        hidden = places(_ids("exclude", exclude))
        among = None if candidates is None else places(_ids("candidates", candidates))
        among = None if among is None else np.unique(among[among >= 0])
        hidden = hidden if include_seen else np.append(hidden, query.seen)
        return self._best(query._replace(seen=hidden), k, among, suits)

    def recommend_all(
        self, users: KeyArray, offsets: Ints, k: int, include_seen: bool
    ) -> Iterator[Recommendations]:
        """Recommends to each bag of at most one user."""
        k = checks.integer("k", k, 1, MOST_K)
        for query in self.ranker.queries(*self.seen(users, offsets)):
            yield self._best(query._replace(seen=query.seen[:0]) if include_seen else query, k)

    def similar(self, item: Any, *, k: int = 10) -> Recommendations:
        """Finds the `k` other items whose vectors have the largest cosines with this one's."""
        k, rows = checks.integer("k", k, 1, MOST_K), self.ranker.shelf.items
        place = rows.places(_encoded("item", [item])[0])
        if not len(place) or place[0] < 0:
            raise InvalidValueError(f"the model knows no {self.item} {str(item)[:200]!r}")
        units = self._units
        return self._best(Query(units, units.vectors(place)[0], place), k)

    def seen(
        self, users: KeyArray, offsets: Ints, times: Doubles | None = None, *more: events.Past
    ) -> tuple[KeyArray, Ints]:
        """Gives the items of each bag's user, oldest first, from before its time if it has one."""
        return events.items_before([*self._stores.pasts, *more], users, offsets, times, MOST_SEEN)

    @functools.cached_property
    def _units(self) -> Any:
        rows = self.ranker.shelf.items
        vectors = rows.vectors(np.arange(len(rows.keys)))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)
        return rows.of(rows.shape, rows.keys, vectors)

    def _best(
        self, query: Query, k: int, among: Ints | None = None, suits: _Filter | None = None
    ) -> Recommendations:
        wanted = k
        while True:  # A filter reads records, so it is asked about no more items than it must be.
            places, scores, _ = query.rows.search(query.vector, wanted, query.seen, among)
            keys = query.rows.keys[places]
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
        features, tests = ItemFeatures(self._spec, self._context), []
        kinds = {
            features.spec.columns_of(name)[0]: name
            for name, one in features.spec.features.items()
            if isinstance(one, Id | IdList | Number)
        }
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


def _matches(spec: FeatureSpec, name: str, asked: Batch, batch: Batch) -> NDArray[np.bool_]:
    """Marks the rows whose feature is one of the asked values, or as a list has one of them."""
    feature = spec.features[name]
    if isinstance(feature, Number):
        alone = FeatureSpec(features={name: feature})
        return np.isin(spec.hashes_of(name, batch), alone.hashes_of(name, asked))
    keys, offsets, _ = batch.bag(spec.keyed.index(name))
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
