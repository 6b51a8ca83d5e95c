"""Users' events, in a table, in memory or in a sorted file, and the histories cut from them."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from longtail._core import features as core
from longtail.cpus import cores
from longtail.data.batch import Doubles, Ints
from longtail.data.context import records
from longtail.data.context.records import Mask, Pages, RecordTable
from longtail.data.context.spec import MOST_SEEN
from longtail.data.shuffle import cache_folder
from longtail.errors import StorageError
from longtail.files import reporting
from longtail.table.keys import KeyArray

EVENT_BYTES = 16

_SORT_MEMORY, _SORT_THREADS = "192MB", 2
_ROWS_AT_ONCE, _EVENTS_AT_ONCE = 1 << 17, 1 << 18


class Events(NamedTuple):
    """Some rows' events, oldest first. Row i has those from `starts[i]` to `ends[i]`.

    Attributes:
        pairs: (N, 2), the bits of a time and an item. Events of one time are in order of item.
    """

    pairs: Ints
    starts: Ints
    ends: Ints

    @classmethod
    def end_to_end(cls, pairs: Ints, offsets: Ints) -> "Events":
        return cls(pairs, offsets[:-1], offsets[1:])


class Windows(NamedTuple):
    """Runs of users' events. Each ends with the events before its time, less the last `tied`."""

    users: KeyArray
    times: Doubles
    tied: Ints


Happened: TypeAlias = tuple[KeyArray, Doubles, KeyArray]
"""Events in any order: their users, times and items."""
Past: TypeAlias = Callable[[KeyArray, Doubles, int], Events]
"""Gives, for rows with these users and times, events that include so many of the last before."""


def histories(pasts: Sequence[Past], users: KeyArray, times: Doubles, length: int) -> Events:
    """Each row's last events from strictly before its time, end to end. Equal ones count once."""
    none = np.zeros(len(users), np.int64)
    found = Events(np.empty((0, 2), np.int64), none, none)
    for past in pasts:
        found = Events.end_to_end(
            *core.merge_events(found, past(users, times, length), times, length)
        )
    return found


def items_before(
    pasts: Sequence[Past], users: KeyArray, offsets: Ints, times: Doubles | None, length: int
) -> tuple[KeyArray, Ints]:
    """Gives the items of `histories`, and their offsets, for bags of at most one user."""
    times = np.full(len(users), np.nan) if times is None else times[np.diff(offsets) > 0]
    pairs, _, ends = histories(pasts, users, times, length)
    return np.ascontiguousarray(pairs[:, 1]), np.append(0, ends)[offsets]


def stored(pages: Pages) -> Past:
    """The events in a table of records. A row with no time sees them all."""

    def past(users: KeyArray, _times: Doubles, _length: int) -> Events:
        data, starts, sizes = records.read(pages, users)
        pairs = data.view(np.int64).reshape(-1, 2)
        return Events(pairs, starts // EVENT_BYTES, (starts + sizes) // EVENT_BYTES)

    return past


class EventIndex:
    """Events in order of user, time and item. A row with no time sees none of them.

    Attributes:
        users: distinct and sorted.
    """

    users: KeyArray
    _bounds: Ints

    def __call__(self, users: KeyArray, times: Doubles, length: int) -> Events:
        distinct, which = np.unique(users, return_inverse=True)  # In order, the search is quicker.
        sides = (self.users.searchsorted(distinct, side) for side in ("left", "right"))
        starts, ends = (self._bounds[places][which] for places in sides)
        return self._read(starts, np.where(np.isnan(times), starts, ends), times, length)

    @property
    def size(self) -> int:
        return int(self._bounds[-1])

    def windows(self, length: int) -> Windows:
        """Cuts each user's events into runs of `length`, from the last."""
        counts = -(-np.diff(self._bounds) // length)
        numbers = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        ends = (lasts := self._bounds[1:].repeat(counts)) - numbers * length
        pairs, _, stops = self._read(ends - 1, ends, np.full(len(ends), np.inf), 1)
        times = np.nextafter(pairs[stops - 1, 0].view(np.float64), np.inf)
        _, starts, stops = self._read(ends, np.minimum(lasts, ends + MOST_SEEN), times, MOST_SEEN)
        return Windows(self.users.repeat(counts), times, stops - starts)

    def add_to(self, table: RecordTable, length: int) -> None:
        """Adds the events to their users' records, each of which keeps its last `length`."""
        marks = np.arange(0, self._bounds[-1], _EVENTS_AT_ONCE)[1:]
        for users in np.split(self.users, self._bounds.searchsorted(marks)):
            end = np.full(len(users), np.inf)
            found = histories([stored(table), self], users, end, length)
            sizes = (found.ends - found.starts) * EVENT_BYTES
            table.put(users, found.pairs.view(np.uint8).ravel(), sizes)

    def _read(self, starts: Ints, ends: Ints, times: Doubles, length: int) -> Events:
        raise NotImplementedError


class EventBatch(EventIndex):
    """A few events, in memory."""

    def __init__(self, happened: Happened) -> None:
        (users, times, items), order = happened, np.lexsort(happened[::-1])
        users, self._pairs = _distinct(users[order], times[order], items[order])
        self.users, starts = np.unique(users, return_index=True)
        self._bounds = np.append(starts, len(users))

    def _read(self, starts: Ints, ends: Ints, times: Doubles, length: int) -> Events:
        return Events(self._pairs, starts, ends)


class EventFile(EventIndex):
    """Any number of events, in a file that goes with the process. Memory holds 16 bytes a user."""

    def __init__(self, parts: Iterable[Happened]) -> None:
        users, starts, count = [np.empty(0, np.int64)], [], 0
        with _reporting():
            self._file = tempfile.TemporaryFile(prefix="longtail-", dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        last: Happened = users[0], np.empty(0), users[0]
        for part in _sorted(parts):
            seen = len(last[0])  # The last event comes along, in case the next repeats it.
            joined: list[np.ndarray] = [np.append(*pair) for pair in zip(last, part, strict=True)]
            own, pairs = _distinct(*joined)
            firsts = np.flatnonzero(_changes(own)[seen:])
            users.append(own[seen:][firsts])
            starts.append(count + firsts)
            with _reporting():
                self._file.write(pairs[seen:].data)
                self._file.flush()
            count, last = count + len(own) - seen, (part[0][-1:], part[1][-1:], part[2][-1:])
        self.users, self._bounds = np.concatenate(users), np.concatenate([*starts, [count]])

    def _read(self, starts: Ints, ends: Ints, times: Doubles, length: int) -> Events:
        with _reporting():
            found = core.read_events(self._file.fileno(), starts, ends, times, length)
        return Events.end_to_end(*found)


def _changes(values: np.ndarray) -> Mask:
    """Marks the first of each run of equal values."""
    return np.append(np.ones(min(len(values), 1), np.bool_), values[1:] != values[:-1])


def _distinct(users: KeyArray, times: Doubles, items: KeyArray) -> tuple[KeyArray, Ints]:
    """Drops the repeats of sorted events, and gives their users and pairs."""
    new = _changes(users) | _changes(times) | _changes(items)
    return users[new], np.c_[times.view(np.int64), items][new]


def _reporting() -> contextlib.AbstractContextManager[None]:
    return reporting("keep the users' events in", cache_folder())


def _sorted(parts: Iterable[Happened]) -> Iterator[Happened]:
    """Sorts events in bounded memory."""
    import duckdb  # A server never sorts.

    with _reporting():
        folder = tempfile.TemporaryDirectory(prefix="longtail-", dir=cache_folder())
    settings: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": _SORT_MEMORY,
        "threads": min(cores(), _SORT_THREADS),
        "temp_directory": os.path.join(folder.name, "sort"),
        "autoinstall_known_extensions": False,
    }
    try:
        with folder, duckdb.connect(config=settings) as engine:
            engine.execute("SET enable_progress_bar = false")
            engine.execute("CREATE TABLE events (who BIGINT, moment DOUBLE, item BIGINT)")
            for part in parts:
                engine.from_arrow(pa.table(part, ["who", "moment", "item"])).insert_into("events")
            ordered = engine.sql("FROM events ORDER BY who, moment, item")
            for batch in ordered.to_arrow_reader(_ROWS_AT_ONCE):
                users, times, items = (column.to_numpy() for column in batch.columns)
                yield users, times, items
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise StorageError(
            f"cannot sort the users' events in {cache_folder()}: {error}; point TMPDIR at a "
            "larger disk"
        ) from None
