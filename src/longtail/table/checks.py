"""Checks of users' settings and arrays, with the wording that they share."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, InvalidValueError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def integer(name: str, value: object, low: int, high: int = 2**62) -> int:
    """`value` as an int in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < low:
        raise InvalidValueError(f"{name} must be at least {low:,}, not {value}")
    if int(value) > high:
        raise InvalidValueError(f"{name} must be at most {high:,}, not {value}")
    return int(value)


def number(
    name: str,
    value: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """`value` as a float that float32 can hold, within the bounds."""
    try:
        if isinstance(value, bool | str | bytes):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}") from None
    except OverflowError:
        result = math.inf
    if not abs(result) <= _FLOAT32_MAX:
        raise InvalidValueError(f"{name} must be finite as a float32, not {value!r}")
    if result < at_least:
        raise InvalidValueError(f"{name} must be at least {at_least:g}, not {value!r}")
    if result <= above:
        raise InvalidValueError(f"{name} must be above {above:g}, not {value!r}")
    if result >= below:
        raise InvalidValueError(f"{name} must be below {below:g}, not {value!r}")
    return result


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor, without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "is_floating_point")


def float_rows(name: str, rows: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """`rows` as a finite, contiguous float32 array of exactly `shape`."""
    if is_tensor(rows):
        rows = (rows.float() if rows.is_floating_point() else rows).numpy(force=True)
    try:
        array = np.asarray(rows)
    except ValueError:
        raise InvalidValueError(f"{name} are ragged; they must have shape {shape}") from None
    if array.dtype.kind not in "fiu":
        raise InvalidTypeError(f"{name} must be real numbers, not {array.dtype}")
    if array.shape != shape and not (array.size == 0 == math.prod(shape)):
        raise InvalidValueError(
            f"{name} have shape {array.shape}, but the keys and the table's dim need {shape}"
        )
    with np.errstate(over="ignore"):
        result = np.require(array, np.float32, ["C", "A"]).reshape(shape)
    if result.size and not (np.isfinite(result.min()) and np.isfinite(result.max())):
        where = tuple(np.argwhere(~np.isfinite(result))[0].tolist())
        raise InvalidValueError(
            f"{name} must be finite as float32, but the one at {where} is {array[where]}"
        )
    return result
