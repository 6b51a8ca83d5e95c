"""Lookups in a bundle's rows: csrc/bindings/serving.cpp."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from longtail._core.lookup import Mode

class Encoding(Enum):
    float32 = ...
    float16 = ...
    int8 = ...

class Combine(Enum):
    concat = ...
    add = ...
    mul = ...
    first = ...

class Precision(Enum):
    float32 = ...
    bfloat16 = ...
    int8 = ...

class Function(Enum):
    Add = ...
    Sub = ...
    Mul = ...
    Div = ...
    Pow = ...
    Relu = ...
    Sigmoid = ...

class Step:
    def __init__(
        self,
        input: int,
        start: int | None,
        bias: NDArray[np.float32] | None,
        weights: NDArray[np.float32] | None,
        precision: Precision,
        *,
        transposed: bool = False,
        relu: bool = False,
        width: int,
        dim: int = 0,
        first: int = 0,
        count: int = 1,
        squared: bool = False,
        function: Function | None = None,
        swapped: bool = False,
    ) -> None: ...

class Steps:
    def __init__(self, inputs: int, steps: Sequence[Step], outputs: Sequence[int], /) -> None: ...
    def run(
        self, inputs: Sequence[NDArray[np.float32]], threads: int, /
    ) -> list[NDArray[np.float32]]: ...

class Layer:
    def __init__(
        self, shapes: Sequence[tuple[int, Encoding]], overlay: bool, shared: bool = False
    ) -> None: ...
    def address(self) -> int: ...
    @staticmethod
    def at(address: int, /) -> Layer: ...
    def put(self, table: int, keys: NDArray[np.int64], rows: NDArray[np.uint8] | None) -> None: ...
    def absorb(self, overlay: Layer, /) -> None: ...
    def size(self, table: int, /) -> int: ...
    def nbytes(self) -> int: ...

class Lookup:
    def __init__(
        self,
        feature: int,
        sources: Sequence[tuple[int, bool, int, int]],
        combine: Combine,
        mode: Mode,
        weighted: bool,
        max_norm: float,
        padding: int | None,
        output: int,
        column: int,
        step: int,
        tally: int | None,
    ) -> None: ...

class Plan:
    def __init__(
        self, shapes: Sequence[tuple[int, Encoding]], lookups: Sequence[Lookup], /
    ) -> None: ...
    def run(
        self,
        layers: Sequence[Layer],
        keys: NDArray[np.int64],
        offsets: NDArray[np.int64],
        weights: NDArray[np.float32] | None,
        bags: int,
        outputs: Sequence[NDArray[np.float32]],
        counters: NDArray[np.int64] | None,
    ) -> None: ...
    def wanted(
        self, keys: NDArray[np.int64], offsets: NDArray[np.int64], bags: int, /
    ) -> dict[int, NDArray[np.int64]]: ...

def read_rows(
    layers: Sequence[Layer],
    table: int,
    keys: NDArray[np.int64],
    /,
    found: NDArray[np.bool_],
    out: NDArray[np.uint8],
) -> None: ...
def search(
    shape: tuple[int, Encoding],
    rows: NDArray[np.uint8],
    query: NDArray[np.float32],
    hidden: NDArray[np.int64],
    target: int,
    /,
    places: NDArray[np.int64],
    scores: NDArray[np.float32],
) -> tuple[int, int]: ...
def has_products(precision: Precision, /) -> bool: ...
def add_counts(
    rows: NDArray[np.float32], first: int, places: Sequence[int], /, counters: NDArray[np.int64]
) -> None: ...
def all_finite(values: NDArray[np.float32], /) -> bool: ...
def share_layers() -> bool: ...
