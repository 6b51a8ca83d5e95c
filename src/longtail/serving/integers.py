"""Whole numbers for a network, with the digits that float32 would drop."""

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidValueError
from longtail.serving.layout import Integers

_EXACT = 2**24  # Below it, float32 holds every integer.


def exact_integers(
    tensor: Integers,
    numbers: NDArray[np.float32],
    keys: NDArray[np.int64],
    offsets: NDArray[np.int64],
) -> NDArray[np.int64]:
    """(B, K) integers, from one column read both as numbers and as ids.

    An integer's key is itself, so large ones are taken from the keys. The numbers say which cells
    are missing, and show up a key that is the hash of text such as `1e9`.
    """
    large = np.abs(numbers) >= _EXACT
    values = np.where(large, 0, numbers).astype(np.int64)
    if large.any():
        full = np.diff(offsets) == numbers.shape[1]
        places = offsets[:-1, None] + np.arange(numbers.shape[1])
        taken = large & full[:, None]
        values[taken] = keys[places[taken]]
    misread = ~np.isclose(values, numbers, rtol=large * 1e-6, atol=0)
    if (wrong := misread | (values < tensor.low) | (values > tensor.high)).any():
        raise InvalidValueError(
            f"{tensor.feature!r} has {numbers[wrong][0]:g}, but the model takes whole numbers from "
            f"{tensor.low:,} to {tensor.high:,}, written out in digits"
        )
    return values
