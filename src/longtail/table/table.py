"""The table: a growing, collision-free map from keys to rows."""

import secrets
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import InvalidTypeError
from longtail.table import checks, snapshot
from longtail.table.faults import explain
from longtail.table.init import Init, Normal
from longtail.table.keys import KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.locks import WriteLock
from longtail.table.runtime import threads

_DEFAULT_INIT = Normal(std=0.01)


class Table:
    """Rows of `dim` floats, one for each key, with no size to choose in advance.

    Lookups never change a table. An optimizer's `step()` does, and so do the explicit writers.
    Any number of threads may read while another writes.

    Args:
        dim: The width of a row.
        name: Its name in checkpoints. The default is its first module path in the model.
        init: How a row starts, as a function of `seed` and its key alone.
        seed: None draws one, from torch's generator if torch is loaded.
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        init: Init = _DEFAULT_INIT,
        seed: int | None = None,
    ) -> None:
        self._dim = checks.integer("a table's dim", dim, 1, _core.MAX_DIM)
        if name is not None and not (isinstance(name, str) and name):
            raise InvalidTypeError(f"a table's name must be text and not empty, not {name!r}")
        if not isinstance(init, Init):
            raise InvalidTypeError(f"init must be Normal, Uniform or Constant, not {init!r}")
        if seed is None:
            seed = _draw_seed()
        self._seed = checks.integer("a table's seed", seed, -(2**63), 2**64 - 1) % 2**64
        self._name, self._init = name, init
        self._path: str | None = None  # Where lt.tables() last found it.
        self.trainable = True
        """False freezes the table: it takes no gradient, and `step()` passes it by."""
        self._start()

    def _start(self) -> None:
        """Sets up what a copy does not share."""
        self._core = self._new_core(self._seed)
        self._write_lock = WriteLock()
        self._optimizer: weakref.ref[Any] | None = None
        self._warned_of_no_optimizer = False

    def _new_core(self, seed: int) -> _core.Table:
        core = _core.Table(self._dim)
        core.set_init(seed, *self._init._terms())
        return core

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def name(self) -> str | None:
        return self._name or self._path

    @property
    def seed(self) -> int:
        """Loading a checkpoint replaces it with the saved one."""
        return self._seed

    def __len__(self) -> int:
        with self._reading() as core:
            return core.size()

    def __bool__(self) -> bool:
        return True

    def contains(self, keys: KeysLike) -> NDArray[np.bool_]:
        """Whether each key has a row, in the shape of `keys`."""
        wanted = to_keys(keys)
        found = np.empty(wanted.size, np.bool_)
        with self._reading() as core:
            core.read(wanted.ravel(), found=found, threads=threads())
        return found.reshape(wanted.shape)

    def lookup(self, keys: KeysLike) -> NDArray[np.float32]:
        """A copy of each key's row, shaped (*keys.shape, dim). A key with no row gives zeros."""
        wanted = to_keys(keys)
        rows = np.empty((wanted.size, self._dim), np.float32)
        with self._reading() as core:
            core.read(wanted.ravel(), values=rows, threads=threads())
        return rows.reshape(*wanted.shape, self._dim)

    def upsert(self, keys: KeysLike, rows: Any) -> None:
        """Sets each key's row; `rows` is (*keys.shape, dim). The last of a repeated key wins.

        A row that exists keeps its count and its optimizer state.
        """
        written = to_keys(keys)
        values = checks.float_rows(f"rows for {self}", rows, (*written.shape, self._dim))
        with self._writing() as core:
            core.upsert(written.ravel(), values.reshape(-1, self._dim), threads=threads())

    def remove(self, keys: KeysLike) -> int:
        """Removes rows with their counts and optimizer state. Returns how many there were."""
        removed = to_keys(keys).ravel()
        with self._writing() as core:
            return core.remove(removed)

    def clear(self) -> None:
        """Removes every row and frees its memory. The clock runs on."""
        with self._writing() as core:
            core.clear()

    def to_arrow(self) -> pa.Table:
        """All rows, sorted by key: `key`, `vector`, `count` and `last_step`."""
        with self._writing() as core:
            return snapshot.to_arrow(snapshot.all_rows(core, self._dim, with_state=False))

    def close(self) -> None:
        """Frees the memory now. Any later use raises; closing again does nothing."""
        with self._write_lock.mutex, suppress(_core.Fault):
            self._core.close()

    @contextmanager
    def _reading(self) -> Iterator[_core.Table]:
        try:
            yield self._core
        except _core.Fault as fault:
            raise explain(fault, [self]) from None

    @contextmanager
    def _writing(self) -> Iterator[_core.Table]:
        with self._write_lock.mutex, self._reading() as core:
            yield core

    def __getstate__(self) -> dict[str, Any]:
        """Copies carry the real rows, but neither a pending gradient nor the optimizer."""
        settings = ("_dim", "_name", "_path", "_init", "_seed", "trainable")
        return {name: getattr(self, name) for name in settings} | {"arrays": snapshot.dump(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        arrays = vars(self).pop("arrays")
        self._start()
        snapshot.commit([snapshot.restore(self, arrays)])

    def __str__(self) -> str:
        return f"table {self.name!r}" if self.name else f"an unnamed table of dim {self._dim}"

    def __repr__(self) -> str:
        try:
            rows = f"rows={self._core.size()}"
        except _core.Fault:
            rows = "closed"
        return f"Table({self._dim}, name={self.name!r}, {rows})"


def _draw_seed() -> int:
    torch = sys.modules.get("torch")
    return int(torch.randint(2**63 - 1, (), device="cpu")) if torch else secrets.randbits(63)
