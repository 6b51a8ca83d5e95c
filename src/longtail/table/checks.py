"""Checks of users' settings and arrays, with the wording that they share."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, InvalidValueError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def integer(name: str, value: object, low: int, high: int = 2**62) -> int:
    """`value` as an int in [low, high]."""
    if type(value) is int and low <= value <= high:  # Optimizers ask at every step.
        return value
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


def settle(owner: object, field: str, check: Callable[..., Any], *args: Any, **bounds: Any) -> None:
    """Checks a field of a frozen dataclass, and stores it as a plain int or float."""
    name = f"{type(owner).__name__}'s {field}"
    object.__setattr__(owner, field, check(name, getattr(owner, field), *args, **bounds))


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor, without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "is_floating_point")


def flags(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Booleans of exactly `shape`; one alone stands for all."""
    array = np.asarray(values.numpy(force=True) if is_tensor(values) else values)
    if array.size and not (array.dtype.kind in "biu" and np.isin(array, (0, 1)).all()):
        raise InvalidTypeError(f"{name} must be booleans, not {array.dtype}")
    if array.shape not in (shape, ()):
        raise InvalidValueError(f"{name} has shape {array.shape}, not the keys' shape, {shape}")
    return np.array(np.broadcast_to(array, shape), np.bool_, order="C")


def float_rows(name: str, rows: Any, shape: tuple[int, ...], largest: float) -> NDArray[np.float32]:
    """`rows` as a contiguous float32 array of exactly `shape`, none of them past `largest`."""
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
    if result.size and not (-largest <= result.min() and result.max() <= largest):
        where = tuple(np.argwhere(~(np.abs(result) <= largest))[0].tolist())
        raise InvalidValueError(
            f"{name} must be finite and within ±{largest:.5g}, "
            f"but the one at {where} is {array[where]}"
        )
    return result
