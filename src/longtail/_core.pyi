"""The C++ core. Private: see csrc/bindings/ for what each call checks and locks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_DIM: int

class Fault(Exception):
    """A refused call. `args` is (kind, item, index, value, bound)."""

def available_isas() -> list[str]: ...
def current_isa() -> str: ...
def select_isa(name: str, /) -> bool: ...
def xxh64(data: NDArray[np.uint8]) -> int: ...
def text_keys(
    offsets: NDArray[np.int32] | NDArray[np.int64],
    data: NDArray[np.uint8],
    keys: NDArray[np.int64],
    present: NDArray[np.bool_],
) -> int: ...

class Table:
    def __init__(self, dim: int, dtype: int) -> None: ...
    def configure(
        self,
        init: tuple[bool, float, float],
        min_count: int,
        max_pending: int | None,
        policies: Sequence[tuple[int, int, float, int]],
    ) -> None: ...
    def set_bloom(self, bits: int, hashes: int, lines: int, ids: int, /) -> None: ...
    def state(self) -> tuple[str, int, int, float]: ...
    def set_state(self, name: str, vectors: int, scalars: int, initial: float, /) -> None: ...
    def counters(self) -> tuple[int, int, int, int, int, int]: ...
    def set_counters(
        self, seed: int, clock: int, updates: int, admitted: int, evicted: int, overflowed: int, /
    ) -> None: ...
    def size(self, pending: bool = False) -> int: ...
    def nbytes(self) -> int: ...
    def read(
        self,
        keys: NDArray[np.int64],
        found: NDArray[np.bool_] | None = None,
        values: NDArray[np.float32] | None = None,
        states: NDArray[np.float32] | None = None,
        counts: NDArray[np.int64] | None = None,
        last_steps: NDArray[np.int64] | None = None,
        pending: bool = False,
        threads: int = 1,
    ) -> None: ...
    def scan(
        self,
        cursor: int,
        keys: NDArray[np.int64],
        values: NDArray[np.float32] | None = None,
        states: NDArray[np.float32] | None = None,
        counts: NDArray[np.int64] | None = None,
        last_steps: NDArray[np.int64] | None = None,
        pending: bool = False,
        consumer: int = 0,
        threads: int = 1,
    ) -> tuple[int, int]: ...
    def upsert(
        self,
        keys: NDArray[np.int64],
        values: NDArray[np.float32] | None = None,
        states: NDArray[np.float32] | None = None,
        counts: NDArray[np.int64] | None = None,
        last_steps: NDArray[np.int64] | None = None,
        pending: bool = False,
        all_new: bool = False,
        threads: int = 1,
    ) -> None: ...
    def remove(self, keys: NDArray[np.int64], /) -> int: ...
    def accumulate(
        self,
        keys: NDArray[np.int64],
        deltas: NDArray[np.float32],
        existed: NDArray[np.bool_],
        applied: NDArray[np.bool_],
        threads: int = 1,
    ) -> None: ...
    def reserve(self, rows: int, pending: int, /) -> None: ...
    def evict(self, threads: int, /) -> int: ...
    def follow(self, consumer: int, /) -> None: ...
    def forget(self, consumer: int, /) -> None: ...
    def changed(self, consumer: int, /) -> tuple[int, int, int, int] | None: ...
    def removed(self, consumer: int, first: int, keys: NDArray[np.int64]) -> None: ...
    def scan_bloom(
        self, cursor: int, numbers: NDArray[np.int64], words: NDArray[np.uint64], consumer: int = 0
    ) -> tuple[int, int]: ...
    def write_bloom(self, numbers: NDArray[np.int64], words: NDArray[np.uint64], /) -> None: ...
    def estimate(self, keys: NDArray[np.int64], counts: NDArray[np.int64]) -> None: ...
    def clear(self) -> None: ...
    def close(self) -> None: ...

def swap_contents(tables: Sequence[Table], others: Sequence[Table], /) -> None: ...

class Pooling:
    def backward(
        self, grads: NDArray[np.float32], trainable: Sequence[bool], threads: int
    ) -> None: ...
    def weight_backward(
        self, grads: NDArray[np.float32], out: NDArray[np.float32], threads: int
    ) -> None: ...

def pool(
    tables: Sequence[Table],
    features: Sequence[int],
    keys: NDArray[np.int64],
    offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float32] | None,
    out: NDArray[np.float32],
    mode: int,
    max_norm: float | None,
    padding: int | None,
    training: bool,
    weight_grads: bool,
    threads: int,
) -> Pooling: ...
def step(
    groups: Sequence[tuple[Sequence[Table], str, Sequence[float], float, bool, float, int]],
    threads: int,
) -> None: ...
def discard_gradients(tables: Sequence[Table], /) -> None: ...
def squared_norms(tables: Sequence[Table], threads: int, /) -> list[float]: ...
def scale_gradients(tables: Sequence[Table], factor: float, /) -> None: ...
def propose(
    table: Table, keys: NDArray[np.int64], values: NDArray[np.float32], forced: bool, /
) -> None: ...
