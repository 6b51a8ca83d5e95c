"""Rows in Redis or Valkey, shared by a fleet of servers, each with a cache in memory.

Each version's rows are written once and never changed. A server notes which delta last wrote each
key, so it reads one whole version however far the others have come.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.rows import Layer, Rows, TableShape, layer_of
from longtail.checkpoint.manifest import Stamp
from longtail.errors import StorageError
from longtail.serving.stores.base import RowStore, View, Wanted
from longtail.serving.stores.cache import SetAssociativeCache
from longtail.serving.stores.redis_hashes import RedisHashes, fields_of
from longtail.table.keys import KeyArray
from longtail.table.storage import Memory, Redis

_REMOVED = -1
_MERGE_RATIO = 8


class _Changes(NamedTuple):
    """Sorted keys of one table, and the number of the delta that wrote each, or `_REMOVED`."""

    keys: KeyArray
    deltas: NDArray[np.int32]

    def over(self, older: "_Changes") -> "_Changes":
        keys = np.concatenate([self.keys, older.keys])
        keys, first = np.unique(keys, return_index=True)
        return _Changes(keys, np.concatenate([self.deltas, older.deltas])[first])


class RedisStore(RowStore):
    takes_shortcuts = False  # A full version lets all the earlier ones expire.

    def __init__(self, cache: Memory | None, where: Redis) -> None:
        self._cache, self._hashes = cache, RedisHashes(where)

    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        self._hashes.write(version.id, rows)
        limit = int(self._cache.limit or 0) if self._cache else 0
        by_recency = bool(self._cache and self._cache.policy == "lru")
        sizes = Counter(shape.row_bytes for shape in shapes)
        total = sum(shape.row_bytes for shape in shapes)
        caches = {
            size: SetAssociativeCache(limit * size * n // total, size, by_recency)
            for size, n in sizes.items()
        }
        family = _Family(self._hashes, shapes, caches, itertools.count(1))
        return _RedisView(family, {0: version.id}, {})


class _Family(NamedTuple):
    """What a full version shares with its descendants. A delta's number is never used again."""

    hashes: RedisHashes
    shapes: Sequence[TableShape]
    caches: Mapping[int, SetAssociativeCache]
    numbers: Iterator[int]


class _RedisView(View):
    """One version in Redis. `ids` are its chain's, and `changes` are runs, oldest first."""

    def __init__(
        self, family: _Family, ids: dict[int, str], changes: dict[int, list[_Changes]]
    ) -> None:
        self._family, self._ids, self._changes = family, ids, changes
        family.hashes.hold(list(ids.values()))

    @property
    def failed(self) -> bool:
        lost = self._family.hashes.lost
        return bool(lost) and not lost.isdisjoint(self._ids.values())

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        number, noted = next(self._family.numbers), dict(self._changes)
        for part in changes:
            marks = np.full(len(part.keys), _REMOVED if part.data is None else number, np.int32)
            run, runs = _Changes(np.sort(part.keys), marks), list(noted.get(part.table, ()))
            while runs and len(runs[-1].keys) < _MERGE_RATIO * len(run.keys):
                run = run.over(runs.pop())
            noted[part.table] = [*runs, run] if len(run.keys) else runs
        self._family.hashes.write(version.id, changes)
        return _RedisView(self._family, self._ids | {number: version.id}, noted)

    def release(self) -> None:
        self._family.hashes.release(list(self._ids.values()))

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        by_size: dict[int, dict[int, KeyArray]] = {}
        for table, keys in wanted().items():
            by_size.setdefault(self._family.shapes[table].row_bytes, {})[table] = keys
        found = (rows for size, keys in by_size.items() for rows in self._fetch(size, keys))
        return [layer_of(self._family.shapes, found)]

    def _fetch(self, size: int, wanted: Mapping[int, KeyArray]) -> Iterator[Rows]:
        """Reads rows from the cache or else from Redis, for tables whose rows have one size."""
        lengths = [len(keys) for keys in wanted.values()]
        tables, keys = np.repeat(list(wanted), lengths), np.concatenate(list(wanted.values()))
        deltas = np.concatenate([self._writers(*pair) for pair in wanted.items()])
        labels = (deltas + 2) << 32 | tables  # A cached row is valid for ever.
        rows, exists = np.zeros((len(keys), size), np.uint8), np.zeros(len(keys), np.bool_)
        cache = self._family.caches[size]
        missed = cache.get(keys, labels, rows, exists)
        if len(missed := missed[deltas[missed] != _REMOVED]):
            groups = {
                self._ids[d]: missed[deltas[missed] == d] for d in set(deltas[missed].tolist())
            }
            fields = {version: fields_of(tables[at], keys[at]) for version, at in groups.items()}
            for at, values in zip(groups.values(), self._family.hashes.read(fields), strict=True):
                held = at[[value is not None for value in values]]
                data = np.frombuffer(b"".join(filter(None, values)), np.uint8)
                if len(data) != len(held) * size:
                    raise StorageError("Redis holds a row of the wrong size; is it shared?")
                rows[held], exists[held] = data.reshape(-1, size), True
            cache.put(keys[missed], labels[missed], rows[missed], exists[missed])
        for table, length, end in zip(wanted, lengths, itertools.accumulate(lengths), strict=True):
            at = end - length + np.flatnonzero(exists[end - length : end])
            yield Rows(table, keys[at], rows[at])

    def _writers(self, table: int, keys: KeyArray) -> NDArray[np.int64]:
        deltas = np.zeros(len(keys), np.int64)
        for run in self._changes.get(table, ()):
            at = np.minimum(run.keys.searchsorted(keys), len(run.keys) - 1)
            np.copyto(deltas, run.deltas[at], where=run.keys[at] == keys)
        return deltas
