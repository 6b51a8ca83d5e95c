"""The items of a next-item model: each one's count of events, its id as written, its features."""

import numpy as np
import pyarrow as pa

from longtail.data.batch import Batch, Ints
from longtail.data.context import records
from longtail.data.context.completion import Completion, Stores
from longtail.data.context.records import Pages, RecordTable
from longtail.data.context.spec import ContextSpec
from longtail.data.features import FeatureSpec
from longtail.table.keys import KeyArray

Name = int | str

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


class ItemFeatures:
    """Makes a row for each item, of its id and all that is joined to it.

    Attributes:
        spec: those features.
    """

    def __init__(self, spec: FeatureSpec, context: ContextSpec) -> None:
        assert context.history
        self._item, columns = context.history.item, {context.history.item}
        for join in context.joins:
            columns.update(join.columns if join.key in columns else ())
        own = {n: one for n, one in spec.features.items() if columns >= {*spec.columns_of(n)}}
        self.spec, self._plan = FeatureSpec(features=own), Completion(spec, context, only=own)

    def __call__(self, keys: KeyArray, stores: Stores) -> Batch:
        plan = self._plan
        batch = plan.spec.encode({self._item: keys}, only=plan.only)
        return plan.fill(batch, stores._replace(counts=None))
