"""The host's half of lookups and steps on a device: csrc/device/."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from longtail._core import Table
from longtail._core.lookup import DistinctKeys, Mode

FIELDS: dict[str, int]
JOB_SIZE: int
RULES: list[str]

def most_tiles(jobs: NDArray[np.int64], field: int, rows: int, columns: int, /) -> int: ...

class Mirror:
    def __init__(self, table: Table, limit_words: int, /) -> None: ...
    def attach(self, address: int, words: int, /) -> None: ...
    def clear(self) -> None: ...
    def shape(self) -> tuple[int, int, int]: ...  # Slots used, their stride, the state's width.
    def dirty_slots(self) -> NDArray[np.int64]: ...
    def write_back(
        self,
        slots: NDArray[np.int64],
        values: NDArray[np.float32],
        states: NDArray[np.float32],
        threads: int,
        /,
    ) -> None: ...
    def stats(self) -> tuple[int, int, int]: ...  # Rows, hits, misses.
    def pending(self) -> tuple[int, int, float]: ...  # The sums' offset, their size, their scale.
    def scale(self, factor: float, /) -> None: ...
    def discard(self) -> None: ...
    def return_borrowed(self, buffer: NDArray[np.float32], threads: int, /) -> None: ...
    def has_host_gradient(self) -> bool: ...
    def evict(self, threads: int, /) -> None: ...

def land(mirrors: Sequence[Mirror], arena: NDArray[np.int32], threads: int) -> None: ...
def hand_down(mirrors: Sequence[Mirror], sums: NDArray[np.float32], threads: int, /) -> None: ...

class Batch:
    tables: int
    words: int
    first_row_word: int
    floats: int
    terms: int
    def wanted(self) -> list[tuple[int, int]]: ...
    def stage(self, arena: NDArray[np.int32], threads: int) -> bool: ...
    def weight_backward(self, dots: NDArray[np.float32], out: NDArray[np.float32]) -> None: ...

def batch(
    mirrors: Sequence[Mirror],
    features: Sequence[int],
    keys: NDArray[np.int64],
    offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float32] | None,
    bags: int,
    modes: Sequence[Mode],
    padding: int | None,
    training: bool,
    record: bool,
    threads: int,
    distinct: DistinctKeys | None,
) -> Batch: ...

class Backward:
    floats: int
    host_floats: int
    words: int
    def stage(self, arena: NDArray[np.int32]) -> None: ...
    def commit(self, address: int, /) -> None: ...

def backward(batch: Batch, mirrors: Sequence[Mirror], trainable: Sequence[bool], /) -> Backward: ...

class Payload:
    tables: list[int]
    sizes: list[int]
    words_for_sums: int

def payload_batch(
    mirrors: Sequence[Mirror], payload: Payload, record: bool, threads: int, /
) -> Batch: ...
def lend(mirrors: Sequence[Mirror], payload: Payload, address: int, threads: int, /) -> None: ...
def stage_sums(
    mirrors: Sequence[Mirror], payload: Payload, arena: NDArray[np.int32], threads: int
) -> None: ...

class Step:
    words: int
    first_row_word: int
    def wanted(self) -> list[tuple[int, int]]: ...
    def hand_over(self, arena: NDArray[np.int32]) -> None: ...
    def finish(self) -> list[int]: ...

def can_update(
    mirrors: Sequence[Mirror], rule: str, settings: Sequence[float], /
) -> list[bool]: ...
def step(mirrors: Sequence[Mirror], threads: int, /) -> Step: ...
