import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = Any  # A DLPack capsule, or anything that can make one.

class Op(enum.Enum):
    COPY = ...
    ADD = ...
    SUB = ...
    MUL = ...
    DIV = ...
    RELU = ...
    SIGMOID = ...
    SQRT = ...
    LESS = ...
    LESS_EQUAL = ...
    EQUAL = ...
    WHERE = ...

class Keep(enum.Enum):
    ALL = ...
    COLUMN_SUMS = ...
    ROW_SUMS = ...

class Chain:
    def __init__(
        self,
        operands: int,
        steps: Sequence[tuple[Op, Sequence[int]]],
        results: Sequence[tuple[int, Keep]],
    ) -> None: ...
    def run(
        self,
        shape: Sequence[int],
        tensors: Sequence[_Array],
        numbers: Sequence[float],
        out: Sequence[_Array],
        threads: int,
    ) -> None: ...

class Packing: ...

def product(
    a: _Array,
    a_transposed: bool,
    b: _Array,
    b_transposed: bool,
    bias: _Array | None,
    relu: bool,
    gate: _Array | None,
    out: _Array,
    packing: Packing | None,
    threads: int,
    halved: bool = False,
) -> None: ...
def can_halve() -> bool: ...
def batch_statistics(
    x: _Array,
    running_mean: _Array,
    running_variance: _Array,
    momentum: float,
    eps: float,
    out: Sequence[_Array],
    threads: int,
) -> None: ...

class Activation(enum.Enum):
    NONE = ...
    RELU = ...
    DICE = ...

_Dropout: TypeAlias = tuple[_Array | None, int, float]

def normalize(
    x: _Array,
    vectors: Sequence[_Array],
    activation: Activation,
    dropout: _Dropout,
    out: _Array,
    threads: int,
) -> None: ...
def norm_sums(
    x: _Array,
    vectors: Sequence[_Array],
    activation: Activation,
    dropout: _Dropout,
    grad: _Array,
    out: _Array,
    threads: int,
) -> None: ...
def norm_backward(
    x: _Array,
    vectors: Sequence[_Array],
    activation: Activation,
    dropout: _Dropout,
    grad: _Array,
    means: _Array,
    out: _Array,
    threads: int,
) -> None: ...
def twist(state: _Array, used: int, out: _Array) -> int: ...
def pair_dots(x: _Array, places: _Array, out: _Array, threads: int) -> None: ...
def pair_dots_backward(
    x: _Array, places: _Array, grad: _Array, out: _Array, threads: int
) -> None: ...
def fm(x: _Array, out: _Array, threads: int) -> None: ...
def fm_backward(x: _Array, grad: _Array, out: _Array, threads: int) -> None: ...
def attend(
    events: _Array,
    targets: _Array,
    weight: _Array,
    vectors: _Array,
    sums: _Array,
    weights: _Array,
    lengths: _Array,
    softmax: bool,
    out: _Array,
    threads: int,
) -> None: ...
def attend_backward(
    events: _Array,
    targets: _Array,
    weight: _Array,
    vectors: _Array,
    sums: _Array,
    weights: _Array,
    lengths: _Array,
    softmax: bool,
    grad: _Array,
    of_events: _Array,
    of_targets: _Array,
    of_unit: _Array,
    threads: int,
) -> None: ...
