from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Reals: TypeAlias = NDArray[np.floating[Any]]  # In one call, all float32 or all float64.

def evaluate(
    origins: _Reals,
    coefficients: _Reals,
    starts: Sequence[int],
    order: int,
    x: _Reals,
    out: _Reals,
    threads: int,
) -> None: ...
def pool(
    origins: _Reals,
    coefficients: _Reals,
    order: int,
    x: _Reals,
    offsets: NDArray[np.int64],
    weights: _Reals,
    out: _Reals,
    threads: int,
) -> None: ...
def project(
    origins: _Reals,
    coefficients: _Reals,
    order: int,
    x: _Reals,
    offsets: NDArray[np.int64],
    out: _Reals,
    pooled: _Reals,
    threads: int,
) -> None: ...
