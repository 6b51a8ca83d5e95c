"""Layers on the vectors of distinct bags: csrc/bindings/repeats.cpp."""

from typing import Any, TypeAlias

from longtail._core.lookup import DistinctBags

_Array: TypeAlias = Any  # A DLPack capsule, or anything that can make one.

def expand(
    bags: DistinctBags, vectors: _Array, summed: bool, out: _Array, threads: int
) -> None: ...
def expand_backward(
    bags: DistinctBags, grad: _Array, summed: bool, out: _Array, threads: int
) -> None: ...
def fm(bags: DistinctBags, vectors: _Array, sums: _Array, out: _Array, threads: int) -> None: ...
def fm_backward(
    bags: DistinctBags, vectors: _Array, sums: _Array, grad: _Array, out: _Array, threads: int
) -> None: ...
def linear(
    bags: DistinctBags,
    vectors: _Array,
    others: _Array,
    weight: _Array,
    bias: _Array | None,
    out: _Array,
    threads: int,
) -> None: ...
def linear_backward(
    bags: DistinctBags,
    vectors: _Array,
    others: _Array,
    weight: _Array,
    grad: _Array,
    vector_grads: _Array,
    weight_grad: _Array,
    threads: int,
) -> None: ...
