"""The items of a next-item model: each one's count of events, its id as written, its features."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from longtail.data.batch import Batch, Ints
from longtail.data.context import records
from longtail.data.context.completion import Completion, Stores
from longtail.data.context.records import Pages, RecordTable
from longtail.data.context.spec import ContextSpec, features_of
from longtail.data.features import FeatureSpec
from longtail.data.features.targets import NO_GROUP
from longtail.table.keys import KeyArray

Name = int | str
Bags = tuple[KeyArray, Ints]

NOBODY = NO_GROUP

_NO_KEYS = np.empty(0, np.int64)
_COUNT_BYTES = 8  # A record is the count, and then the id's text unless that is its key's digits.


class Catalogue:
    """Keeps a record for each item in `table`. One thread at a time may use it."""

    def __init__(self, table: RecordTable) -> None:
        self.table = table
        self._arrays: tuple[KeyArray, Ints] | None = None

    @property
    def arrays(self) -> tuple[KeyArray, Ints]:
        """All the keys, sorted, and their counts."""
        if self._arrays is None:
            keys = np.sort(self.table.keys())
            self._arrays = keys, self.table.first_words(keys)
        return self._arrays

    def add(self, batch: Batch, bag: int, events: int = 1) -> None:
        """Lists the items of a batch that has their texts, and counts so many events for each."""
        start, end = batch.bounds(bag)[[0, -1]]
        keys, firsts, counts = np.unique(batch.keys[start:end], True, return_counts=True)
        (known, totals), counts = self.arrays, counts * events
        if (new := self.table.sizes(keys) == 0).any():
            assert batch.texts is not None
            texts = batch.texts.take(pa.array(start + firsts[new])).to_pylist()
            written = [
                bytes(_COUNT_BYTES) + (b"" if text in (None, b"%d" % key) else text)
                for key, text in zip(keys[new].tolist(), texts, strict=True)
            ]
            sizes = np.array(list(map(len, written)))
            self.table.put(keys[new], np.frombuffer(b"".join(written), np.uint8), sizes)
            places = known.searchsorted(keys[new])
            known, totals = np.insert(known, places, keys[new]), np.insert(totals, places, 0)
        totals[known.searchsorted(keys)] += counts
        self.table.first_words(keys, adding=counts)
        self._arrays = known, totals

    def remove(self, keys: KeyArray) -> None:
        """Forgets distinct items."""
        self.table.remove(keys)
        self._arrays = None


def names(pages: Pages, keys: KeyArray) -> list[Name]:
    """Gives the items' ids as the data wrote them."""
    data, starts, sizes = records.read(pages, keys)
    spans = zip(
        keys.tolist(), (starts + _COUNT_BYTES).tolist(), (starts + sizes).tolist(), strict=True
    )
    return [
        data[start:end].tobytes().decode(errors="replace") if end > start else key
        for key, start, end in spans
    ]


class Events(NamedTuple):
    """Rows of a user's earlier items, end to end, and the one that followed them.

    Attributes:
        users: their keys, or `NOBODY`.
    """

    earlier: KeyArray
    offsets: Ints
    following: KeyArray
    users: KeyArray

    @classmethod
    def of(
        cls, earlier: KeyArray, offsets: Ints, following: KeyArray, users: Bags | None = None
    ) -> Self:
        nobody = np.full(len(following), NOBODY)
        return cls(earlier, offsets, following, nobody if users is None else one_each(*users))


def one_each(keys: KeyArray, offsets: Ints) -> KeyArray:
    """Gives the key of each bag of at most one, or `NOBODY`."""
    found = np.full(len(offsets) - 1, NOBODY)
    found[offsets[1:] > offsets[:-1]] = keys
    return found


def as_column(keys: KeyArray) -> pa.Array:
    return pa.array(keys, mask=keys == NOBODY)


class Described:
    """Makes a row for each item, of its id and all that is joined to it, and likewise for users.

    Args:
        of_users: the users' features that are wanted.

    Attributes:
        spec: the features of the rows.
    """

    def __init__(
        self, spec: FeatureSpec, context: ContextSpec, of_users: Collection[str] = ()
    ) -> None:
        assert context.history
        self._item, self._user = context.history.item, context.history.user
        names = {*features_of(self._item, spec, context.joins), *of_users}
        own = {name: one for name, one in spec.features.items() if name in names}
        self.spec, self._plan = FeatureSpec(features=own), Completion(spec, context, only=own)

    def __call__(self, items: KeyArray, stores: Stores, users: KeyArray = _NO_KEYS) -> Batch:
        """Gives the items' rows and then the users'. Each lacks the other side's features."""
        gaps = [pa.nulls(len(side), pa.int64()) for side in (users, items)]
        columns = {
            self._item: pa.concat_arrays([pa.array(items), gaps[0]]),
            self._user: pa.concat_arrays([gaps[1], as_column(users)]),
        }
        batch = self._plan.spec.encode(columns, only=self._plan.only)
        return self._plan.fill(batch, stores._replace(counts=None))
