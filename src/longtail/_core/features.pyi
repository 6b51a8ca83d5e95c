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

def id(column: int, fallback: int | None, /) -> Feature: ...
def id_list(
    column: int,
    separator: str,
    max_length: int,
    weights: int | None,
    weight_separator: str,
    fallback: int | None,
    /,
) -> Feature: ...
def cross(parts: Sequence[Feature], /) -> Feature: ...
def number(
    column: int, boundaries: Sequence[float] | None, scale: tuple[float, float] | None, /
) -> Feature: ...
def timestamp(column: int, parts: Sequence[int], format: str, /) -> Feature: ...
def vector(column: int, size: int, separator: str, /) -> Feature: ...
def value(column: int, required: bool, may_be_negative: bool, /) -> Feature: ...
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
