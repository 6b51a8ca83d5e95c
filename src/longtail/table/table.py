"""The table: a growing, collision-free map from keys to rows."""

import secrets
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, InvalidValueError, StateError
from longtail.files import PathLike
from longtail.table import checks, columns, info, parquet, snapshot
from longtail.table.admission import Bloom, Counter, waiting_counts
from longtail.table.eviction import Policy, as_policies
from longtail.table.init import Init, Normal
from longtail.table.keys import KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.runtime import explaining, threads
from longtail.table.state import Options, TableState
from longtail.table.storage import Disk, Tier, as_tiers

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
        options = Options(
            dim, init, dtype, admit, as_policies(evict), as_tiers(storage), bool(keep_strings)
        )
        if seed is None:
            seed = _draw_seed()
        seed = checks.integer("a table's seed", seed, -(2**63), 2**64 - 1) % 2**64
        self._table_state = TableState(options, name, seed)

    @property
    def dim(self) -> int:
        return self._table_state.dim

    @property
    def dtype(self) -> str:
        return self._table_state.options.dtype

    @property
    def admit(self) -> Counter | Bloom | None:
        return self._table_state.options.admit

    @property
    def storage(self) -> tuple[Tier, ...]:
        return self._table_state.storage

    @property
    def name(self) -> str | None:
        return self._table_state.name

    @property
    def seed(self) -> int:
        """Loading a checkpoint replaces it with the saved one."""
        return self._table_state.seed

    @property
    def trainable(self) -> bool:
        """False freezes the table: it takes no gradient, and `step()` passes it by."""
        return self._table_state.trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._table_state.trainable = trainable

    @property
    def local(self) -> bool:
        """True says that each `torch.distributed` rank is meant to have rows of its own."""
        return self._table_state.local

    @local.setter
    def local(self, local: bool) -> None:
        self._table_state.local = local

    def __len__(self) -> int:
        return self._table_state.size()

    def __bool__(self) -> bool:
        return True

    def contains(self, keys: KeysLike) -> NDArray[np.bool_]:
        """Whether each key has a row, in the shape of `keys`."""
        wanted = to_keys(keys)
        return self._table_state.contains(wanted.ravel()).reshape(wanted.shape)

    def lookup(self, keys: KeysLike) -> NDArray[np.float32]:
        """A copy of each key's row, shaped (*keys.shape, dim). A key with no row gives zeros."""
        wanted = to_keys(keys)
        return self._table_state.lookup(wanted.ravel()).reshape(*wanted.shape, self.dim)

    def prefetch(self, keys: KeysLike) -> None:
        """Has the disk start on the rows that a coming lookup will need, and returns at once."""
        if isinstance(self.storage[-1], Disk):
            wanted = to_keys(keys).ravel()
            with explaining([self]):
                self._table_state.host.prefetch(wanted)

    def upsert(self, keys: KeysLike, rows: Any) -> None:
        """Sets each key's row; `rows` is (*keys.shape, dim). The last of a repeated key wins.

        A row that exists keeps its count and its optimizer state.
        """
        self._table_state.upsert(keys, rows)

    def accumulate(self, keys: KeysLike, deltas: Any, existed: Any) -> NDArray[np.bool_]:
        """Updates by adding, so that concurrent writers do not overwrite each other.

        `existed` says for each key whether it had a row when the caller read it. If it had and
        still has, its delta is added. If it had none and still has none, the delta becomes its
        row. Otherwise the delta is dropped: a removed key stays removed, and the first insert
        stands. The call is atomic, and repeated keys apply in order.

        Returns:
            Whether each delta was applied.
        """
        return self._table_state.accumulate(keys, deltas, existed)

    def remove(self, keys: KeysLike) -> int:
        """Removes rows, with their state, and exact counters. Returns how many rows there were."""
        removed = to_keys(keys).ravel()
        with self._table_state.writing() as core:
            return core.remove(removed)

    def evict(self) -> int:
        """Applies all the eviction policies now. Returns how many rows went."""
        with self._table_state.writing() as core:
            return core.evict(threads())

    def clear(self) -> None:
        """Removes every row and every count, and frees their memory. The clock runs on."""
        with self._table_state.writing() as core:
            core.clear()

    def stats(self) -> info.Stats:
        return info.stats_of(self._table_state)

    def describe(self, key: int | str) -> info.KeyInfo:
        """Whether one id has a row, and if not, how far its count has come."""
        wanted = to_keys([key])
        if wanted.size != 1:
            raise InvalidValueError(f"describe takes one id, not {key!r}")
        return info.describe(self._table_state, wanted.ravel())

    def to_arrow(self) -> pa.Table:
        """All rows, sorted by key: `key`, `vector`, `count`, `last_step`, and any `text`."""
        with self._table_state.writing():
            return columns.to_arrow(columns.read_all(self._table_state, "rows", with_state=False))

    def pending(self) -> pa.Table:
        """The ids that are counted but have no row yet: `key`, `count`, `last_step`, `text`."""
        if isinstance(self.admit, Bloom):
            raise StateError(
                f"{self} has a Bloom filter, which cannot list its ids; ask about one with "
                "describe(key), or use lt.admit.Counter"
            )
        with self._table_state.writing():
            waiting = columns.read_all(self._table_state, "pending")
        return columns.to_arrow(waiting | {"count": waiting_counts(waiting["count"])})

    def to_parquet(self, path: PathLike) -> None:
        """Streams the columns of `to_arrow()` to a file, which appears whole or not at all."""
        parquet.write(self._table_state, path)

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
        self._table_state.close()

    def __getstate__(self) -> dict[str, Any]:
        """Copies carry the real rows, but neither a pending gradient nor the optimizer."""
        return snapshot.to_pickle(self._table_state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self, **snapshot.arguments_of(state), seed=0)
        snapshot.refill(self._table_state, state)

    def __str__(self) -> str:
        return str(self._table_state)

    def __repr__(self) -> str:
        return f"Table({self.dim}, name={self.name!r}, {self._table_state.summary()})"


def _draw_seed() -> int:
    torch = sys.modules.get("torch")
    return int(torch.randint(2**63 - 1, (), device="cpu")) if torch else secrets.randbits(63)
