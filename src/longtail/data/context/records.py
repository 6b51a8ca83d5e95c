"""Records of any size by key, kept as rows of a table. docs/bundle-format.md specifies the pages.

So they go into checkpoints, deltas, storage tiers and Redis just as a model's rows do.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.batch import Ints, offsets_of
from longtail.data.packing import Bytes
from longtail.table import columns
from longtail.table.budget import Budget
from longtail.table.keys import KeyArray
from longtail.table.ranks import Ranks
from longtail.table.spiller import Spiller
from longtail.table.state import state_of
from longtail.table.storage import Disk, Memory
from longtail.table.table import Table

PAGE_BYTES = core.PAGE_BYTES

Mask: TypeAlias = NDArray[np.bool_]
Pages: TypeAlias = Callable[[KeyArray], tuple[Mask, Bytes]]
"""Gives, for distinct keys, whether each has a page, and (N, PAGE_BYTES) with zeros if not."""

_HEADER_BYTES = core.PAGE_HEADER_BYTES
_PAGE_STEP = core.PAGE_STEP
_SCANNED_BYTES = 4 << 20


class Records(NamedTuple):
    """Some keys' records. Key i has `sizes[i]` bytes from `starts[i]` on, and 0 if it has none."""

    data: Bytes
    starts: Ints
    sizes: Ints


def read(
    pages: Pages, keys: KeyArray, offsets: Ints | None = None, missing: Bytes | None = None
) -> Records:
    """Reads the record of each key, or of each bag of at most one. A repeated key is read once.

    `missing` is put at the end of the data, and a row with no record starts there.
    """
    return Records(*core.read_records(pages, keys, offsets, missing))


class RecordTable:
    """Records in a table, which spills to the folder `spill`. One thread at a time may write.

    Args:
        memory: its budget in bytes. Without one, it spills only when memory runs short.
    """

    def __init__(self, memory: int | None, spill: str) -> None:
        self.table, self._settings = Table(PAGE_BYTES // 4, seed=0), (memory, spill)
        self.table.trainable = False
        self._state, below = state_of(self.table), Disk(spill)
        self._budget = Budget([self.table], Memory(memory), below) if memory else None
        self._spiller = Spiller([] if memory else [self.table], below)

    def __call__(self, keys: KeyArray) -> tuple[Mask, Bytes]:
        """Reads pages."""
        found = np.empty(len(keys), np.bool_)
        words = np.empty((len(keys), PAGE_BYTES // 4), np.float32)
        with self._state.reading() as core:
            core.read(keys, found, words, is_lookup=True)
        return found, words.view(np.uint8)

    def empty_copy(self) -> "RecordTable":
        return RecordTable(*self._settings)

    def put(self, keys: KeyArray, data: Bytes, sizes: Ints) -> None:
        """Sets the records of distinct keys. They are end to end in `data`, and none is empty."""
        self.remove(keys, keeping=sizes)
        page_keys, firsts = _page_keys(keys, sizes)
        pages = np.zeros((len(page_keys), PAGE_BYTES), np.uint8)
        pages.view(np.int64)[firsts, :2] = np.c_[sizes, keys]
        runs = np.c_[
            np.full(len(keys), _HEADER_BYTES), sizes, -(sizes + _HEADER_BYTES) % PAGE_BYTES
        ]
        pages.ravel()[np.tile([False, True, False], len(keys)).repeat(runs.ravel())] = data
        self._write(page_keys, pages)

    def remove(self, keys: KeyArray, keeping: Ints | None = None) -> None:
        """Removes distinct keys' records, but for those that are no larger than `keeping`."""
        sizes = self.sizes(keys)
        gone = sizes > (0 if keeping is None else keeping)
        self.table.remove(_page_keys(keys[gone], sizes[gone])[0])

    def sizes(self, keys: KeyArray) -> Ints:
        """The bytes of each key's record, or 0."""
        return _sizes(keys, self(keys)[1])

    def first_words(self, keys: KeyArray, adding: Ints | None = None) -> Ints:
        """Reads the integer that each of some distinct keys' records begins with, or adds to it."""
        pages = self(keys)[1]
        words = pages.view(np.int64)[:, _HEADER_BYTES // 8]
        if adding is not None:
            words += adding
            self._write(keys, pages)
        return words.copy()

    def keys(self) -> KeyArray:
        """All the keys that have records."""
        found = (keys[_sizes(keys, pages) > 0] for keys, pages in self._scan())
        return np.concatenate([np.empty(0, np.int64), *found])

    def become(self, other: "RecordTable") -> bool:
        """Takes on another's records, writing only pages that differ. Tells whether any did."""
        changed = False
        for keys, pages in other._scan():
            found, ours = self(keys)
            if (differs := ~found | (ours != pages).any(axis=1)).any():
                self._write(keys[differs], pages[differs])
                changed = True
        gone = [keys[~other.table.contains(keys)] for keys, _ in self._scan()]
        return bool(sum(map(self.table.remove, gone))) or changed

    def share(self, ranks: Ranks) -> None:
        """Gives every rank the leader's records, in place of its own."""
        if not ranks.leads:
            self.table.clear()
        parts = (keys.tobytes() + pages.tobytes() for keys, pages in self._scan() if len(keys))
        while part := ranks.all_to_all([next(parts, b"") if ranks.leads else b""] * ranks.size)[0]:
            if not ranks.leads:
                count, data = (
                    len(part) // (8 + PAGE_BYTES),
                    np.frombuffer(bytearray(part), np.uint8),
                )
                self._write(data[: 8 * count].view(np.int64), data[8 * count :].reshape(count, -1))

    def enforce_budget(self) -> None:
        """Spills pages until the table fits its memory, as far as its index lets it."""
        if self._budget:
            self._budget.enforce_budget(strict=False)
        self._spiller.enforce_budget()

    def _write(self, keys: KeyArray, pages: Bytes) -> None:
        with self._state.writing() as core:  # `upsert` would refuse bytes that look like NaN.
            core.upsert(keys, pages.view(np.float32))
        self.enforce_budget()

    def _scan(self) -> Iterator[tuple[KeyArray, Bytes]]:
        for part in columns.scan(self._state, "rows", _SCANNED_BYTES):
            yield part["key"], part["vector"].view(np.uint8)


def _sizes(keys: KeyArray, pages: Bytes) -> Ints:
    """The size of the record that each page begins. Only a first page has its own key in it."""
    words = pages.view(np.int64)
    return np.where(words[:, 1] == keys, words[:, 0], 0)


def _page_keys(keys: KeyArray, sizes: Ints) -> tuple[KeyArray, Ints]:
    """The keys of all the records' pages, in order, and the place of each record's first."""
    counts = (sizes + _HEADER_BYTES - 1) // PAGE_BYTES + 1
    bounds = offsets_of(counts)
    numbers = np.arange(bounds[-1]) - bounds[:-1].repeat(counts)
    return keys.repeat(counts) + numbers * _PAGE_STEP, bounds[:-1]
