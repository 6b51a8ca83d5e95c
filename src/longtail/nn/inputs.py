"""Checks and converts the offsets and weights that come with keys."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, InvalidValueError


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
