"""The table: a growing, collision-free map from keys to rows."""

import secrets
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError, StateError
from longtail.files import PathLike
from longtail.table import checks, columns, info, parquet, pickling
from longtail.table.admission import Bloom, Counter, waiting_counts
from longtail.table.eviction import Policy, as_policies
from longtail.table.faults import explain
from longtail.table.init import Init, Normal
from longtail.table.keys import KeyArray, KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.locks import WriteLock
from longtail.table.options import LARGEST, Options
from longtail.table.remote import Exchange
from longtail.table.runtime import threads
from longtail.table.shard import WHOLE
from longtail.table.storage import Disk, Tier, as_tiers, core_tiers
from longtail.table.strings import Strings, texts_of

_DEFAULT_INIT = Normal(std=0.01)


class Table:
    """Rows of `dim` floats, one for each key, with no size to choose in advance.

    Lookups never change a table. An optimizer's `step()` does, and so do the explicit writers,
    which pass by the admission filter. Any number of threads may read while another writes.
    After `lt.distributed.shard`, these methods see only this rank's shard.

    Args:
        dim: The width of a row.
        name: Its name in checkpoints. The default is its first module path in the model.
        init: How a row starts, as a function of `seed` and its key alone.
        seed: None draws one, from torch's generator if torch is loaded.
        dtype: How vectors are stored: "float32", "bfloat16" or "float16". Arithmetic, optimizer
            state and everything returned are float32.
        admit: A filter from `lt.admit`. Until an id passes it, it has no row and reads as zeros.
        evict: A policy from `lt.evict`, or a list of them.
        storage: Tiers from `lt.storage`, the fastest first. The default is memory with no limit.
        keep_strings: Keep the text of ids that came as strings, for listing and export.
    """

    __module__ = "longtail"  # Pickles name it by this, so it must never move.

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        init: Init = _DEFAULT_INIT,
        seed: int | None = None,
        dtype: str = "float32",
        admit: Counter | Bloom | None = None,
        evict: Policy | Iterable[Policy] | None = None,
        storage: Tier | Iterable[Tier] | None = None,
        keep_strings: bool = False,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise InvalidTypeError(f"a table's name must be text and not empty, not {name!r}")
        dtype = str(dtype).removeprefix("torch.")
        self._options = Options(
            dim, init, dtype, admit, as_policies(evict), as_tiers(storage), bool(keep_strings)
        )
        self._name = name
        self._path: str | None = None  # Where lt.tables() last found it.
        self.trainable = True
        """False freezes the table: it takes no gradient, and `step()` passes it by."""
        self.local = False
        """True says that each `torch.distributed` rank is meant to have rows of its own."""
        self._layout: dict[str, Any] = {}  # How a module that makes its own keys does so.
        if seed is None:
            seed = _draw_seed()
        seed = checks.integer("a table's seed", seed, -(2**63), 2**64 - 1) % 2**64
        self._bloom_shape = self._options.bloom_shape
        self._host = self._options.new_core(seed, self._bloom_shape)
        self._device: Any = None  # What a GPU holds of it: see device/mirror.py.
        self._shard = WHOLE  # The keys that it holds. See table/remote.py for the next two.
        self._exchange: Exchange | None = None
        self._copy: Table | None = None
        self._strings = Strings() if self._options.keep_strings else None
        self._write_lock = WriteLock()
        self._followers: dict[str, Any] = {}  # See checkpoint/chain.py.
        self._optimizer: weakref.ref[Any] | None = None
        self._warned_of_no_optimizer = False
        self._spiller: Callable[[], Any] = lambda: None  # Any that watches it: see spiller.py.

    def _store_in(self, storage: Iterable[Tier]) -> None:
        """Moves a table from plain memory into tiers. Any `Device` tier must stay as it is."""
        options = replace(self._options, storage=as_tiers(storage))
        with self._write_lock.mutex, self._reading(vectors=False) as core:
            core.move_to(core_tiers(options.storage))
            self._options = options

    @property
    def dim(self) -> int:
        return self._options.dim

    @property
    def dtype(self) -> str:
        return self._options.dtype

    @property
    def admit(self) -> Counter | Bloom | None:
        return self._options.admit

    @property
    def storage(self) -> tuple[Tier, ...]:
        return self._options.storage

    @property
    def name(self) -> str | None:
        return self._name or self._path

    @property
    def seed(self) -> int:
        """Loading a checkpoint replaces it with the saved one."""
        with self._reading(vectors=False) as core:
            return core.counters()["seed"]

    def __len__(self) -> int:
        with self._reading(vectors=False) as core:
            return core.size()

    def __bool__(self) -> bool:
        return True

    def contains(self, keys: KeysLike) -> NDArray[np.bool_]:
        """Whether each key has a row, in the shape of `keys`."""
        wanted = to_keys(keys)
        found = np.empty(wanted.size, np.bool_)
        with self._reading(vectors=False) as core:
            core.read(wanted.ravel(), found=found, threads=threads())
        return found.reshape(wanted.shape)

    def lookup(self, keys: KeysLike) -> NDArray[np.float32]:
        """A copy of each key's row, shaped (*keys.shape, dim). A key with no row gives zeros."""
        wanted = to_keys(keys)
        rows = np.empty((wanted.size, self.dim), np.float32)
        with self._writing() if self._device else self._reading() as core:
            core.read(wanted.ravel(), values=rows, is_lookup=True, threads=threads())
        return rows.reshape(*wanted.shape, self.dim)

    def prefetch(self, keys: KeysLike) -> None:
        """Has the disk start on the rows that a coming lookup will need, and returns at once."""
        if isinstance(self.storage[-1], Disk):
            wanted = to_keys(keys).ravel()
            with self._reading(vectors=False) as core:
                core.prefetch(wanted)

    def upsert(self, keys: KeysLike, rows: Any) -> None:
        """Sets each key's row; `rows` is (*keys.shape, dim). The last of a repeated key wins.

        A row that exists keeps its count and its optimizer state.
        """
        written = to_keys(keys)
        values = self._checked_rows("rows", rows, written)
        with self._writing() as core:
            self._remember_raw(written, keys)
            own = self._own(written.ravel())
            core.upsert(written.ravel()[own], values[own], threads=threads())

    def accumulate(self, keys: KeysLike, deltas: Any, existed: Any) -> NDArray[np.bool_]:
        """Updates by adding, so that concurrent writers do not overwrite each other.

        `existed` says for each key whether it had a row when the caller read it. If it had and
        still has, its delta is added. If it had none and still has none, the delta becomes its
        row. Otherwise the delta is dropped: a removed key stays removed, and the first insert
        stands. The call is atomic, and repeated keys apply in order.

        Returns:
            Whether each delta was applied.
        """
        if self.dtype != "float32":
            raise InvalidValueError(
                f"{self} has {self.dtype} rows, which would round small deltas away; accumulate "
                'needs dtype="float32"'
            )
        written = to_keys(keys)
        values = self._checked_rows("deltas", deltas, written)
        flags = checks.flags("existed", existed, written.shape)
        applied, own = np.zeros(written.size, np.bool_), self._own(written.ravel())
        with self._writing() as core:
            self._remember_raw(written, keys)
            done = applied[own]
            core.accumulate(written.ravel()[own], values[own], flags.ravel()[own], done, threads())
        applied[own] = done
        return applied.reshape(written.shape)

    def remove(self, keys: KeysLike) -> int:
        """Removes rows, with their state, and exact counters. Returns how many rows there were."""
        removed = to_keys(keys).ravel()
        with self._writing() as core:
            return core.remove(removed)

    def evict(self) -> int:
        """Applies all the eviction policies now. Returns how many rows went."""
        with self._writing() as core:
            return core.evict(threads())

    def clear(self) -> None:
        """Removes every row and every count, and frees their memory. The clock runs on."""
        with self._writing() as core:
            core.clear()

    def stats(self) -> info.Stats:
        with self._reading(vectors=False) as core:
            return info.stats_of(core, self.storage, self._device)

    def describe(self, key: int | str) -> info.KeyInfo:
        """Whether one id has a row, and if not, how far its count has come."""
        wanted = to_keys([key])
        if wanted.size != 1:
            raise InvalidValueError(f"describe takes one id, not {key!r}")
        cap = self.admit.min_count - 1 if isinstance(self.admit, Bloom) else 0
        with self._writing() as core:
            text = self._strings.of(wanted.ravel())[0] if self._strings else None
            return info.describe(core, self.dim, wanted.item(), text, cap)

    def to_arrow(self) -> pa.Table:
        """All rows, sorted by key: `key`, `vector`, `count`, `last_step`, and any `text`."""
        with self._writing():
            return columns.to_arrow(columns.read_all(self, "rows", with_state=False))

    def pending(self) -> pa.Table:
        """The ids that are counted but have no row yet: `key`, `count`, `last_step`, `text`."""
        if isinstance(self.admit, Bloom):
            raise StateError(
                f"{self} has a Bloom filter, which cannot list its ids; ask about one with "
                "describe(key), or use lt.admit.Counter"
            )
        with self._writing():
            waiting = columns.read_all(self, "pending")
        return columns.to_arrow(waiting | {"count": waiting_counts(waiting["count"])})

    def to_parquet(self, path: PathLike) -> None:
        """Streams the columns of `to_arrow()` to a file, which appears whole or not at all."""
        parquet.write(self, path)

    @classmethod
    def from_parquet(cls, path: PathLike, **options: Any) -> "Table":
        """A table with a file's rows. `options` are the constructor's; the file gives `dim`.

        The file needs `key`, of integers or strings, and `vector`, of lists of numbers. `count`,
        `last_step` and `text` are read too if it has them.
        """
        if "dim" in options:
            raise InvalidTypeError("from_parquet takes no dim, since the file's vectors give it")
        return parquet.read(path, lambda dim: cls(dim, **options))

    def close(self) -> None:
        """Frees the memory now. Any later use raises; closing again does nothing."""
        with self._write_lock.mutex, suppress(_core.Fault):
            self._strings = self._device = self._exchange = self._copy = None
            self._host.close()

    def _own(self, keys: KeyArray) -> slice | NDArray[np.bool_]:
        """Selects those of some flat keys that belong here."""
        return slice(None) if self._shard == WHOLE else self._shard.owns(keys)

    def _checked_rows(self, what: str, rows: Any, keys: KeyArray) -> NDArray[np.float32]:
        shape = (*keys.shape, self.dim)
        checked = checks.float_rows(f"{what} for {self}", rows, shape, LARGEST[self.dtype])
        return checked.reshape(-1, self.dim)

    def _remember(self, keys: KeyArray, texts: Any) -> None:
        """Notes the text of keys that a step is about to see."""
        if self._strings and texts is not None:
            with self._write_lock.mutex:
                self._strings.remember(keys, texts)

    def _remember_raw(self, keys: KeyArray, raw: KeysLike) -> None:
        if self._strings:
            self._remember(keys, texts_of(raw))

    @contextmanager
    def _reading(self, vectors: bool = True) -> Iterator[_core.Table]:
        try:
            yield self._core if vectors else self._host
        except _core.Fault as fault:
            raise explain(fault, [self]) from None

    @contextmanager
    def _writing(self) -> Iterator[_core.Table]:
        with self._write_lock.mutex, self._reading() as core:
            yield core

    @property
    def _core(self) -> _core.Table:
        """The host's table, once it has all that a device has changed. `_host` does not wait."""
        if device := self._device:
            device.write_back()
        return self._host

    def __getstate__(self) -> dict[str, Any]:
        """Copies carry the real rows, but neither a pending gradient nor the optimizer."""
        return pickling.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self, **pickling.arguments_of(state), seed=0)
        pickling.refill(self, state)

    def __str__(self) -> str:
        return f"table {self.name!r}" if self.name else f"an unnamed table of dim {self.dim}"

    def __repr__(self) -> str:
        try:
            rows = f"rows={self._host.size()}"
        except _core.Fault as fault:
            rows = fault.args[0]
        return f"Table({self.dim}, name={self.name!r}, {rows})"


def _draw_seed() -> int:
    torch = sys.modules.get("torch")
    return int(torch.randint(2**63 - 1, (), device="cpu")) if torch else secrets.randbits(63)
