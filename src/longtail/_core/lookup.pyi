"""Pooled lookups and their backward pass: csrc/bindings/pooling.cpp."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from longtail._core import Table

class Mode(Enum):
    sum = ...
    mean = ...
    sqrtn = ...
    max = ...

class Pooling:
    def backward(
        self, grads: NDArray[np.float32], trainable: Sequence[bool], threads: int
    ) -> None: ...
    def weight_backward(
        self, grads: NDArray[np.float32], out: NDArray[np.float32], threads: int
    ) -> None: ...

class DistinctKeys:
    def __init__(
        self, keys: NDArray[np.int64], offsets: NDArray[np.int64], rows: int, /
    ) -> None: ...

class DistinctBags:
    def __init__(
        self,
        features: Sequence[int],
        modes: Sequence[Mode],
        keys: NDArray[np.int64],
        offsets: NDArray[np.int64],
        weights: NDArray[np.float32] | None,
        rows: int,
        distinct: DistinctKeys | None,
        threads: int,
    ) -> None: ...
    def part(self, begin: int, end: int) -> tuple[DistinctBags, NDArray[np.int64]]: ...
    @property
    def rows(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def fields(self) -> int: ...

def pool_distinct(
    tables: Sequence[Table],
    bags: DistinctBags,
    out: NDArray[np.float32],
    training: bool,
    threads: int,
) -> Pooling: ...
def pool(
    tables: Sequence[Table],
    features: Sequence[int],
    keys: NDArray[np.int64],
    offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float32] | None,
    out: NDArray[np.float32],
    modes: Sequence[Mode],
    max_norm: float | None,
    padding: int | None,
    training: bool,
    weight_grads: bool,
    threads: int,
    distinct: DistinctKeys | None,
) -> Pooling: ...
