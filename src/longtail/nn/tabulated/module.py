"""`lt.tabulate`, and the module that it gives."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longtail.errors import InvalidTypeError, InvalidValueError, StateError
from longtail.nn.inputs import as_offsets
from longtail.nn.tabulated import passes
from longtail.nn.tabulated.curve import Net
from longtail.nn.tabulated.fitting import Errors, fit
from longtail.nn.tabulated.passes import Pieces
from longtail.table import checks
from longtail.torch_internals import is_exporting, never_compiled

_evaluate = never_compiled(passes.evaluate)


def tabulate(net: Net, low: float, high: float, tolerance: float = 1e-5) -> "Tabulated":
    """A table that stands in for `net` as it is now, in evaluation mode.

    On [low, high] its values are measured to be within `tolerance` of the net's, or it is refused.
    Outside, it continues in a straight line with the value and slope of the nearer end.

    Args:
        net: a module or a function from (N, 1) to (N, width), whose rows are independent.
    """
    low = checks.number("low", low)
    high = checks.number("high", high, above=low)
    return Tabulated(*fit(net, low, high, checks.number("tolerance", tolerance, above=0)))


class Tabulated(nn.Module):
    """Fifth-order polynomials, joined so that the second derivative is continuous.

    Gradients of any order reach its inputs. It has no parameters. NaN gives NaN, in that row or
    bag alone. Results have the type of `x`, and are computed in that of the table.

    Attributes:
        errors: the largest errors of `value`, `first` and `second` derivative that were measured.
    """

    origins: Tensor
    coefficients: Tensor

    def __init__(self, pieces: Pieces, errors: Errors) -> None:
        super().__init__()
        self.register_buffer("origins", pieces.origins)
        self.register_buffer("coefficients", pieces.coefficients)
        self.errors = errors

    @property
    def knots(self) -> Tensor:
        """Where the pieces meet, from `low` to `high`."""
        return self.origins[1:]

    @property
    def width(self) -> int:
        """How many numbers it gives for each."""
        return self.coefficients.shape[2]

    def forward(self, x: Tensor) -> Tensor:
        """(N,) to (N, width); or like the net, (..., 1) to (..., width)."""
        return self._at(x, 0)

    def derivative(self, x: Tensor, order: int = 1) -> Tensor:
        """Of every column with respect to `x`, in the shape that `forward` gives."""
        return self._at(x, checks.integer("order", order, 0, 5))

    @never_compiled
    def pool(self, x: Tensor, weights: Tensor, offsets: Any) -> Tensor:
        """out[b, c] = the sum over bag b of weights[i, c] * self(x)[i], without storing self(x).

        Args:
            x: (N,), all bags end to end.
            weights: (N, C).
            offsets: (B + 1,) integers from 0 to N. An empty bag gives zeros.

        Returns:
            (B, C, width).
        """
        pieces, points = self._pieces(0), _points(x)
        if _real("weights", weights).ndim != 2 or weights.shape[0] != points.shape[0]:
            raise InvalidValueError(
                f"weights have shape {tuple(weights.shape)}; they must be ({len(points)}, C), "
                "a row for each x"
            )
        if not (x.is_cpu and weights.is_cpu and pieces.origins.is_cpu):
            raise InvalidValueError("pool runs on the CPU; move the table, x and weights there")
        dtype, bounds = pieces.origins.dtype, _bounds(offsets, len(points))
        return passes.pool(pieces, points.to(dtype), weights.to(dtype), bounds).to(x.dtype)

    def extra_repr(self) -> str:
        low, high = self.knots[[0, -1]].tolist()
        pieces = f"{len(self.knots) - 1} pieces on [{low:g}, {high:g}]"
        return f"width={self.width}, {pieces}, error={self.errors.value:.1e}"

    def _at(self, x: Tensor, order: int) -> Tensor:
        pieces = self._pieces(order)
        points = _points(x).to(pieces.origins.dtype)
        if x.device != pieces.origins.device:
            raise InvalidValueError(f"x is on {x.device}, and the table on {pieces.origins.device}")
        in_core = x.is_cpu and not is_exporting()
        out: Tensor = _evaluate(pieces, points) if in_core else pieces.traceable(points)
        if x.ndim not in (1, 2):
            out = out.view(*x.shape[:-1], self.width)
        return out.to(x.dtype)

    def _pieces(self, order: int) -> Pieces:
        pieces = Pieces(self.origins, self.coefficients, order)
        if pieces.origins.dtype not in (torch.float32, torch.float64):
            raise StateError(
                f"the table was converted to {pieces.origins.dtype}, which cannot hold its knots; "
                "tabulate again, and keep it in float32 or float64"
            )
        return pieces


def _real(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidTypeError(f"{name} must be a tensor of floats, not {type(tensor).__name__}")
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        raise InvalidTypeError(
            f"{name} must be a dense tensor of floats, not {tensor.layout} {tensor.dtype}"
        )
    return tensor


def _points(x: Tensor) -> Tensor:
    if _real("x", x).ndim > 1 and x.shape[-1] != 1:
        raise InvalidValueError(
            f"x has shape {tuple(x.shape)}; it must be (N,) or end in 1, as x.unsqueeze(-1) does"
        )
    return x if x.ndim == 1 else x.reshape(-1)


def _bounds(offsets: Any, points: int) -> passes.Offsets:
    bounds = as_offsets(offsets).copy()  # Backward reads them again.
    if not bounds.size or bounds[-1] != points:
        found = f"is {bounds[-1]}" if bounds.size else "is missing"
        raise InvalidValueError(
            f"the last offset {found}; give B + 1 offsets, which end at the length of x, {points}"
        )
    if (falls := np.flatnonzero(bounds[1:] < bounds[:-1])).size:
        i = falls[0] + 1
        raise InvalidValueError(
            f"offsets[{i}] is {bounds[i]}, after {bounds[i - 1]}; offsets must never fall"
        )
    return bounds
