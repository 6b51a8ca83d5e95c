"""The inside of a table, which the rest of Longtail reaches with `state_of(table)`.

The layers above attach their parts to it: a device's copy, the ranks' exchange and a spiller.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table import checks
from longtail.table.admission import Bloom, BloomShape, Counter, bloom_shape
from longtail.table.eviction import Capacity, Policy, core_policy
from longtail.table.init import Init
from longtail.table.keys import KeyArray, KeysLike, Strings, texts_of
from longtail.table.keys import keys as to_keys
from longtail.table.ranks import Ranks
from longtail.table.runtime import explaining, threads
from longtail.table.shard import WHOLE, Shard
from longtail.table.storage import Tier, as_tiers, core_tiers

# The largest value that each dtype holds.
LARGEST = {"float32": (2 - 2**-23) * 2**127, "bfloat16": (2 - 2**-7) * 2**127, "float16": 65504.0}
_PENDING_PER_ROW = 4


@dataclass(frozen=True)
class Options:
    """A table's fixed settings, checked together."""

    dim: int
    init: Init
    dtype: str
    admit: Counter | Bloom | None
    evict: tuple[Policy, ...]
    storage: tuple[Tier, ...]
    keep_strings: bool

    def __post_init__(self) -> None:
        checks.integer("a table's dim", self.dim, 1, _core.MAX_DIM)
        object.__setattr__(self, "dim", int(self.dim))
        if not isinstance(self.init, Init):
            raise InvalidTypeError(f"init must be Normal, Uniform or Constant, not {self.init!r}")
        if self.dtype not in LARGEST:
            raise InvalidValueError(
                f"dtype must be one of {', '.join(LARGEST)}, not {self.dtype!r}"
            )
        if not isinstance(self.admit, Counter | Bloom | None):
            raise InvalidTypeError(
                f"admit must be a filter such as lt.admit.Counter(3), not {self.admit!r}"
            )
        normal, offset, scale = self.init._terms()
        if max(abs(offset), abs(offset + scale * (6 if normal else 1))) > LARGEST[self.dtype]:
            raise InvalidValueError(f"init {self.init} gives values that {self.dtype} cannot hold")

    @property
    def bloom_shape(self) -> BloomShape | None:
        return bloom_shape(self.admit) if isinstance(self.admit, Bloom) else None

    @property
    def max_pending(self) -> int | None:
        if isinstance(self.admit, Counter) and self.admit.max_pending:
            return self.admit.max_pending
        capacities = [policy.rows for policy in self.evict if isinstance(policy, Capacity)]
        return _PENDING_PER_ROW * min(capacities) if capacities else None

    def new_core(self, seed: int, bloom: BloomShape | None) -> _core.Table:
        core = _core.Table(self.dim, _core.Dtype[self.dtype], core_tiers(self.storage))
        self.configure(core, WHOLE)
        core.set_counters(seed=seed)
        if bloom:
            core.set_bloom(**bloom._asdict())
        return core

    def configure(self, core: _core.Table, shard: Shard) -> None:
        """Gives the core these settings. A shard gets its share of each limit on ids."""
        min_count = self.admit.min_count if self.admit else 0
        policies = [core_policy(policy, shard) for policy in self.evict]
        max_pending = self.max_pending and shard.share(self.max_pending)
        core.configure(self.init._terms(), min_count, max_pending, policies)


class DevicePart(Protocol):
    """What a GPU holds of a table: some of its rows, and its pending gradient."""

    def write_back(self) -> None:
        """Brings the host's rows up to date."""

    def discard_gradient(self) -> None:
        """Drops the pending gradient, if it has one."""

    def tier_stats(self) -> tuple[int, int, float]:
        """Returns its rows, its bytes and its hit rate."""


class MemoryWatcher(Protocol):
    """Moves a table's rows out of memory when that runs short."""

    def enforce_budget(self) -> None:
        """Spills rows until the tables fit."""

    def expect(self, size: int, held: int) -> None:
        """Spills now if the tables, which hold `held` bytes, could not grow to `size`."""


class Exchange(Ranks):
    """Ranks that share tables. Each call passes over the tables that are not sharded.

    A sharded table has a working copy. Lookups first fetch their rows into the copy and then read
    that. Backward leaves its gradient there, and a step sends that to the shards.
    """

    held: frozenset["TableState"] = frozenset()
    """The tables whose copies have all that is wanted for now."""

    def pull(self, wanted: Iterable[tuple["TableState", KeyArray]]) -> frozenset["TableState"]:
        """Fills the copies, and says whose. Ranks that wait in any other call serve this one."""
        raise NotImplementedError

    def before_step(self, groups: Sequence[tuple[Any, ...]]) -> None:
        """Gives the shards their gradients. Each group is tables, and then its step's settings."""
        raise NotImplementedError

    def clip(self, tables: Sequence["TableState"], dense: float, limit: float) -> float:
        """Clips the tables' gradients along with a dense squared norm. Returns the joint norm."""
        raise NotImplementedError

    def discarded(self, tables: Iterable["TableState"]) -> None:
        """Hears that this rank has dropped their gradients."""
        raise NotImplementedError


class TableState:
    """A table's rows, its settings and what is attached to it.

    A method that shares its name with one of `Table` does the same. A `KeyArray` must be flat.

    Attributes:
        host: The rows in the core. Its vectors may lag behind a device's: see `synced`.
        path: Where `lt.tables` last found it.
        layout: How a module that makes its own keys does so. A load with another is refused.
        shard: The keys that it holds.
        copy: The working copy of a table that has an `exchange`.
        mutex: Held by whoever changes the table or copies it whole. Lookups never wait for it.
        optimizer, spiller: Weak references.
    """

    def __init__(self, options: Options, name: str | None, seed: int) -> None:
        self.options, self.given_name, self.dim = options, name, options.dim
        self.trainable, self.local = True, False
        self.bloom_shape = options.bloom_shape
        self.host = options.new_core(seed, self.bloom_shape)
        self.strings = Strings() if options.keep_strings else None
        self.path: str | None = None
        self.layout: dict[str, Any] = {}
        self.shard = WHOLE
        self.device: DevicePart | None = None
        self.exchange: Exchange | None = None
        self.copy: TableState | None = None
        self.spiller: Callable[[], MemoryWatcher | None] = lambda: None
        self.optimizer: Callable[[], object | None] = lambda: None
        self.warned_of_no_optimizer = False
        self.mutex = threading.RLock()
        _ALL.add(self)

    def __str__(self) -> str:
        return f"table {self.name!r}" if self.name else f"an unnamed table of dim {self.dim}"

    @property
    def name(self) -> str | None:
        return self.given_name or self.path

    @property
    def storage(self) -> tuple[Tier, ...]:
        return self.options.storage

    @property
    def seed(self) -> int:
        with explaining([self]):
            return self.host.counters()["seed"]

    @property
    def readable(self) -> "TableState":
        """What lookups read: its working copy if it has one, or else itself."""
        return self.copy or self

    def synced(self) -> _core.Table:
        """Writes back the rows that a device has changed, and returns `host`."""
        if device := self.device:
            device.write_back()
        return self.host

    @contextmanager
    def reading(self) -> Iterator[_core.Table]:
        """Gives the `synced` rows, and explains the core's refusals within the block."""
        with explaining([self]):
            yield self.synced()

    @contextmanager
    def writing(self) -> Iterator[_core.Table]:
        """Does what `reading` does, and keeps other writers out."""
        with self.mutex, explaining([self]):
            yield self.synced()

    def size(self) -> int:
        with explaining([self]):
            return self.host.size()

    def contains(self, keys: KeyArray) -> NDArray[np.bool_]:
        found = np.empty(len(keys), np.bool_)
        with explaining([self]):
            self.host.read(keys, found=found, threads=threads())
        return found

    def counts(self, keys: KeyArray) -> NDArray[np.int64]:
        """Returns how often each key's row was trained on, or 0 if it has none."""
        counts = np.empty(len(keys), np.int64)
        with explaining([self]):
            self.host.read(keys, counts=counts, threads=threads())
        return counts

    def lookup(self, keys: KeyArray) -> NDArray[np.float32]:
        rows = np.empty((len(keys), self.dim), np.float32)
        with self.writing() if self.device else explaining([self]):
            self.host.read(keys, values=rows, is_lookup=True, threads=threads())
        return rows

    def upsert(self, keys: KeysLike, rows: Any) -> None:
        written = to_keys(keys)
        values = self.checked_rows("rows", rows, written.shape)
        with self.writing() as core:
            self.remember_ids(written, keys)
            own = self.own(written.ravel())
            core.upsert(written.ravel()[own], values[own], threads=threads())

    def accumulate(self, keys: KeysLike, deltas: Any, existed: Any) -> NDArray[np.bool_]:
        if self.options.dtype != "float32":
            raise InvalidValueError(
                f"{self} has {self.options.dtype} rows, which would round small deltas away; "
                'accumulate needs dtype="float32"'
            )
        written = to_keys(keys)
        values = self.checked_rows("deltas", deltas, written.shape)
        flags = checks.flags("existed", existed, written.shape)
        applied, own = np.zeros(written.size, np.bool_), self.own(written.ravel())
        with self.writing() as core:
            self.remember_ids(written, keys)
            done = applied[own]
            core.accumulate(written.ravel()[own], values[own], flags.ravel()[own], done, threads())
        applied[own] = done
        return applied.reshape(written.shape)

    def held_bytes(self) -> int:
        """Returns the memory that it takes, which is 0 once it is emptied or closed."""
        with suppress(_core.Fault):
            return self.host.nbytes()
        return 0

    def summary(self) -> str:
        """Says how many rows it has, or in a word why it cannot be used."""
        try:
            return f"rows={self.host.size()}"
        except _core.Fault as fault:
            return str(fault.args[0])

    def own(self, keys: KeyArray) -> slice | NDArray[np.bool_]:
        """Selects the keys that belong to its shard."""
        return slice(None) if self.shard == WHOLE else self.shard.owns(keys)

    def checked_rows(self, what: str, rows: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Checks a row for each key of an array of that `shape`, and returns them as (N, dim)."""
        largest = LARGEST[self.options.dtype]
        checked = checks.float_rows(f"{what} for {self}", rows, (*shape, self.dim), largest)
        return checked.reshape(-1, self.dim)

    def remember_texts(self, keys: KeyArray, texts: Any) -> None:
        """Notes the text of keys that are about to be written, if it keeps strings."""
        if self.strings and texts is not None:
            with self.mutex:
                self.strings.remember(keys, texts)

    def remember_ids(self, keys: KeyArray, raw: KeysLike) -> None:
        """Does what `remember_texts` does, given the ids that the keys were made from."""
        if self.strings:
            self.remember_texts(keys, texts_of(raw))

    def propose_rows(self, keys: KeyArray, rows: NDArray[np.float32], forced: bool) -> None:
        """Says where these keys' rows start, if the next step admits them or they are `forced`."""
        with explaining([self]):
            _core.propose(self.host, keys, rows, forced)

    def write_in_next_step(self, write: Callable[[], int]) -> None:
        """Runs `write` as if in the coming step, to which its rows will then not seem idle.

        `write` returns how many rows it made. They count as admitted.
        """
        with self.writing() as core:
            counters = core.counters()
            core.set_counters(**counters | {"clock": counters["clock"] + 1})
            try:
                counters["admitted"] += write()
            finally:
                core.set_counters(**counters)

    def follow_changes(self, consumer: int) -> None:
        """Starts a record of the changes from now on, in place of any that `consumer` has."""
        with self.writing() as core:
            core.follow(consumer)

    def forget_changes(self, consumer: int) -> None:
        with self.writing() as core:
            core.forget(consumer)

    def knows_changes(self, consumer: int) -> bool:
        """Whether the record of `consumer` is whole. A load, for one, ends every record."""
        with self.writing() as core:
            return core.changed(consumer) is not None

    def store_in(self, storage: Iterable[Tier]) -> None:
        """Moves the rows from plain memory into tiers. Any `Device` tier must stay as it is."""
        options = replace(self.options, storage=as_tiers(storage))
        with self.mutex, explaining([self]):
            self.host.move_to(core_tiers(options.storage))
            self.options = options

    def new_working_copy(self) -> "TableState":
        """Makes an empty table in memory, in which a key with no row reads as it would here."""
        options = replace(self.options, admit=None, evict=(), storage=as_tiers(None))
        copy = TableState(options, self.name, self.seed)
        copy.host.configure(options.init._terms(), int(self.options.admit is not None), None, [])
        return copy

    def become_working_copy(self) -> None:
        """Drops its rows, to hold from now on only those that a server last sent."""
        self.host = self.new_working_copy().host

    def reseed(self, seed: int) -> None:
        """Gives a working copy the seed of the table that it stands for."""
        self.host.set_counters(seed=seed)

    def close(self) -> None:
        with self.mutex, suppress(_core.Fault):
            self.strings = self.device = self.exchange = self.copy = None
            self.host.close()


class HasState(Protocol):
    """Stands for `Table` in the modules that it imports."""

    _table_state: TableState


state_of: Callable[[HasState], TableState] = attrgetter("_table_state")
"""Returns the inside of a `Table`. Every lookup and step calls it for each table."""


def exchange_of(tables: Iterable[TableState]) -> Exchange | None:
    """Finds the ranks that share these tables, if any is sharded."""
    for table in tables:
        if table.exchange:
            return table.exchange
    return None


def discard_gradients(tables: Sequence[TableState]) -> None:
    """Drops the tables' pending gradients, wherever in this process those are."""
    _core.discard_gradients([table.host for table in tables])
    for table in tables:
        if table.device:
            table.device.discard_gradient()
    if exchange := exchange_of(tables):
        exchange.discarded(tables)


@contextmanager
def write_locked(tables: Iterable[TableState]) -> Iterator[None]:
    """Keeps other writers out. It locks in one global order, so that no two sets deadlock."""
    held = []
    try:
        for table in sorted(tables, key=id):
            table.mutex.acquire()
            held.append(table.mutex)
        yield
    finally:
        for mutex in held:
            mutex.release()


def _unlock_in_child() -> None:
    for table in _ALL:  # The threads that held the locks do not exist here.
        table.mutex = threading.RLock()


_ALL: weakref.WeakSet[TableState] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_in_child)
