"""From raw cells to keys: csrc/bindings/features.cpp."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ints: TypeAlias = NDArray[np.int64]
_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]

MAX_LIST: int

class Feature: ...

def id(column: int, fallback: int | None, fold_booleans: bool, usual: int | None, /) -> Feature: ...
def id_list(
    column: int,
    separator: str,
    other_separators: Sequence[str],
    max_length: int,
    weights: int | None,
    weight_separator: str,
    fallback: int | None,
    padding: int | None,
    fold_booleans: bool,
    /,
) -> Feature: ...
def aligned(lists: Sequence[Feature], gap: int, /) -> Feature: ...
def cross(parts: Sequence[Feature], /) -> Feature: ...
def number(
    column: int,
    boundaries: Sequence[float] | None,
    scale: tuple[float, float, float] | None,
    limits: tuple[float, float],
    float64: bool,
    codes: bool,
    separator: str,
    usual: int | None,
    /,
) -> Feature: ...
def timestamp(column: int, parts: Sequence[int], format: str, /) -> Feature: ...
def vector(
    column: int, size: int, separator: str, scales: Sequence[tuple[float, float]], /
) -> Feature: ...
def value(
    column: int, required: bool, may_be_negative: bool, limits: tuple[float, float], /
) -> Feature: ...
def exact(column: int, format: str | None, separator: str, /) -> Feature: ...
def label(column: int, positive: str | None, /) -> Feature: ...

class Encoder:
    def __init__(
        self, features: Sequence[Feature], names: tuple[str, ...], keeps_text: Sequence[bool], /
    ) -> None: ...
    def __call__(
        self, rows: object, decimal: int, /
    ) -> tuple[
        _Ints,
        _Ints,
        _Floats,
        _Floats | None,
        tuple[_Ints, _Bytes] | None,
        list[tuple[int, int, int, int]],
    ]: ...

# csrc/bindings/records.cpp

_Records: TypeAlias = tuple[
    NDArray[np.int32], _Bytes, NDArray[np.uint32], _Bytes, list[tuple[int, int, int, bytes]]
]

class Csv:
    def __init__(
        self, separator: int, fields: int, header: bytes, backslashes: bool, /
    ) -> None: ...
    def cut(self, data: _Bytes, /) -> tuple[int, int]: ...
    def split(self, data: _Bytes, wanted: Sequence[int], /) -> _Records: ...

class Json:
    def __init__(self, one_a_line: bool, /) -> None: ...
    def cut(self, data: _Bytes, /) -> tuple[int, int]: ...
    def split(self, data: _Bytes, keys: Sequence[str], commas: bool, /) -> _Records: ...
    def keys(self, data: _Bytes, /) -> list[bytes]: ...

def borrow(size: int, /) -> _Bytes: ...

# csrc/bindings/packing.cpp

SLACK: int

def pack(
    rows: int,
    keys: _Ints,
    offsets: _Ints,
    weights: _Floats | None,
    texts: tuple[_Ints, _Bytes] | None,
    matrices: Sequence[_Bytes],
    /,
) -> tuple[_Bytes, _Ints]: ...
def unpack(
    data: _Bytes,
    starts: _Ints,
    features: int,
    weighted: bool,
    has_text: bool,
    /,
    matrices: Sequence[_Bytes],
) -> tuple[_Ints, _Ints, _Floats | None, tuple[_Ints, _Bytes] | None]: ...
def hash_rows(
    keys: _Ints, offsets: _Ints, features: Sequence[int], words: NDArray[np.uint32], /
) -> _Ints: ...
def find_rows(data: _Bytes, rows: int, /) -> _Ints: ...

# csrc/bindings/regroup.cpp: keys, offsets, and each key's position in the input.

def group(
    keys: _Ints, rows: _Ints, bags: int, fallback: int | None, padding: int | None, /
) -> tuple[_Ints, _Ints, _Ints]: ...
def fill_empty(
    keys: _Ints, offsets: _Ints, fallback: int, padding: int | None, /
) -> tuple[_Ints, _Ints, _Ints]: ...
