"""Checks and converts the offsets and weights that come with keys."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table.keys import KeyArray, keys

_MOST_BAGS = 1 << 30


def as_offsets(offsets: Any) -> NDArray[np.int64]:
    """One-dimensional int64 offsets that start at 0. The core checks that they rise."""
    try:
        array = offsets.numpy(force=True) if torch.is_tensor(offsets) else np.asarray(offsets)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"offsets must be a flat array of integers: {error}") from None
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidTypeError(f"offsets must be integers, not {array.dtype}")
    if array.ndim != 1:
        raise InvalidValueError(f"offsets must have one dimension, not shape {array.shape}")
    if array.size and array[0] != 0:
        raise InvalidValueError(f"offsets[0] is {array[0]}; offsets must start at 0")
    if array.dtype == np.int64 and array.flags.carray:
        return array
    return np.require(array, np.int64, ["C", "A"])


def as_coordinates(ids: torch.Tensor) -> tuple[KeyArray, NDArray[np.int64], tuple[int, ...]]:
    """A sparse tensor's keys, the bag that each is in, and how the bags are arranged."""
    if ids.is_floating_point() or ids.dense_dim() or ids.ndim < 2:
        raise InvalidTypeError(
            "a sparse tensor of ids must have integer values and at least two dimensions, all "
            f"sparse, not {ids.dtype} and {tuple(ids.shape)}; its values are the ids"
        )
    # As they are stored: coalescing would add up the ids that share a coordinate.
    *leading, _ = ids._indices().numpy(force=True)
    bags = tuple(ids.shape[:-1])
    if math.prod(bags) > _MOST_BAGS:
        raise InvalidValueError(f"one call takes at most {_MOST_BAGS:,} bags, not {bags}")
    if any(len(a) and (a.min() < 0 or a.max() >= n) for a, n in zip(leading, bags, strict=True)):
        raise InvalidValueError(f"the sparse tensor has an index outside its shape, {ids.shape}")
    rows = leading[0] if len(bags) == 1 or 0 in bags else np.ravel_multi_index(leading, bags)
    return keys(ids._values()), np.asarray(rows, np.int64), bags


def check_last_offset(offsets: NDArray[np.int64], keys: int) -> None:
    if not offsets.size or offsets[-1] != keys:
        found = f"is {offsets[-1]}" if offsets.size else "is missing"
        raise InvalidValueError(f"the last offset {found}; it must be the number of keys, {keys}")


def as_weights(name: str, weights: Any, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Flat float32 weights, still attached to their graph."""
    if weights is None:
        return None
    try:
        tensor = weights if torch.is_tensor(weights) else torch.from_numpy(np.array(weights))
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"{name} must be an array of numbers: {error}") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InvalidTypeError(f"{name} must be dense and real, not {tensor.layout} {tensor.dtype}")
    if tuple(tensor.shape) != shape:
        raise InvalidValueError(
            f"{name} have shape {tuple(tensor.shape)}; they must have the keys' shape, {shape}"
        )
    return tensor.to("cpu", torch.float32).reshape(-1).contiguous()
