from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail._core import Table
from longtail._core.device import Mirror, Payload

_Bytes: TypeAlias = NDArray[np.uint8]
_Parcel: TypeAlias = tuple[_Bytes, list[int]]

def owners(keys: NDArray[np.int64], shards: int, /) -> NDArray[np.uint32]: ...
def ask(
    wanted: Sequence[tuple[int, int, Sequence[NDArray[np.int64]]]], shards: int, threads: int, /
) -> _Parcel: ...
def answer_bytes(asked: _Bytes, apart: Sequence[int], /) -> int: ...
def answer(
    tables: Sequence[Table], asked: Sequence[_Bytes], apart: Sequence[int], threads: int, /
) -> _Parcel: ...
def fill(
    copies: Sequence[Table],
    asked: Sequence[_Bytes],
    answers: Sequence[_Bytes],
    apart: Sequence[int],
    threads: int,
    /,
) -> None: ...
def take(
    copies: Sequence[Table],
    numbers: Sequence[int],
    apart: Sequence[Mirror],
    shards: int,
    threads: int,
    /,
) -> _Parcel: ...
def give(
    tables: Sequence[Table],
    messages: Sequence[_Bytes],
    scale: float,
    apart: Sequence[int],
    threads: int,
    /,
) -> None: ...
def payload(messages: Sequence[_Bytes], apart: Sequence[int], /) -> Payload: ...
