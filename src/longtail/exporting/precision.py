"""Refuses a model that needs more of a float64 argument than the float32 that a bundle reads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.exporting.signature import Argument

_TOLERANCE = 2e-4  # Of an output, or of 1.
_TRIALS = 4
_A_TIME = 1.7e9  # In seconds. float32 rounds it to a multiple of 128.


def check_precision(
    arguments: Sequence[Argument], outputs_of: Callable[[dict[Argument, Any]], Sequence[Tensor]]
) -> None:
    """Raises if rounding a float64 argument to float32 changes the model's outputs.

    Each is tried near its example, and at the size of a time.

    Args:
        outputs_of: Runs the model on its example, with these arguments replaced.
    """
    wide = [one for one in arguments if one.role == "numbers" and one.array.dtype == np.float64]
    random = np.random.default_rng(0)
    for offset, spread in [(0, 0), (0, 1e-7), (_A_TIME, 1e-8)] * _TRIALS if wide else ():
        exact = {
            one: (one.array + offset) * (1 + spread * random.uniform(-1, 1, one.array.shape))
            for one in wide
        }
        try:
            expected = outputs_of(_given(exact))
        except (IndexError, RuntimeError):  # The model takes no such values.
            continue
        for one in wide:
            rounded = exact[one].astype(np.float32).astype(np.float64)
            found = outputs_of(_given(exact | {one: rounded}))
            if any(map(_differ, found, expected)):
                raise InvalidValueError(
                    f"the outputs depend on more digits of {one.name!r} than the float32 that a "
                    "bundle reads; pass it as int64, which stays exact, or pass what forward "
                    "computes from it, such as a difference of times, as float32"
                )


def _given(values: dict[Argument, Any]) -> dict[Argument, Any]:
    return {
        one: torch.tensor(array) if torch.is_tensor(one.example) else array.copy()
        for one, array in values.items()
    }


def _differ(found: Tensor, expected: Tensor) -> bool:
    return not torch.allclose(found, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
