"""Finds a table's knots: each piece is halved for as long as it is measured to be too far off."""

import math
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.nn.tabulated.curve import Curve, Net
from longtail.nn.tabulated.passes import Pieces

_MOST_BYTES = 128 << 20
_MOST_PIECES = 1 << 17
_MOST_HALVINGS = 48
_FIRST_PIECES = 4
_MARGIN = 0.5  # The rest of the tolerance is for rounding, and for what lies between the samples.
_SAMPLES = 16  # In each piece, at least,
_SAMPLES_IN_ALL = 4096  # and as densely as this many over the whole range.
_PEAKS = (0.11, 0.28, 0.5, 0.72, 0.89)  # Of the errors of a quintic's derivatives.
_PHASE = (math.sqrt(5) - 1) / 2  # Keeps the samples out of step with a periodic net.
_CHUNK = 1 << 19  # Numbers in one of the net's outputs.

# A quintic on [0, 1] from its value and two derivatives at 0, and then at 1.
_HERMITE = (
    (1, 0, 0, 0, 0, 0),
    (0, 1, 0, 0, 0, 0),
    (0, 0, 0.5, 0, 0, 0),
    (0, -6, -1.5, 10, -4, 0.5),
    (0, 8, 1.5, -15, 7, -1),
    (0, -3, -0.5, 6, -3, 0.5),
)


class Errors(NamedTuple):
    """The largest absolute differences from the net that were found, over all columns."""

    value: float
    first: float
    second: float


def fit(
    net: Net, low: float, high: float, tolerance: float, *, derivatives: bool = True
) -> tuple[Pieces, Errors]:
    """The values are within `tolerance`, or it raises.

    With `derivatives`, pieces are also halved for their sake, but only while that helps: at a kink
    it never would.
    """
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        fitter = _Fitter(Curve(net), low, high, tolerance)
        pieces, sampled = fitter.refine(derivatives)
        return pieces, fitter.verify(pieces, sampled)


class _Fitter:
    def __init__(self, curve: Curve, low: float, high: float, tolerance: float) -> None:
        self._curve, self._tolerance = curve, tolerance
        self._type = str(curve.dtype).removeprefix("torch.")
        knots = torch.linspace(low, high, _FIRST_PIECES + 1, dtype=torch.float64)
        self._knots = torch.unique(self._rounded(knots))
        if len(self._knots) < 2:
            raise InvalidValueError(f"low and high are the same {self._type}; widen the range")
        values = curve.values(self._knots)
        self._width = values.shape[1]
        self._most = min(_MOST_PIECES, _MOST_BYTES // (6 * self._width * curve.dtype.itemsize))
        self._check_precision(values)

    def refine(self, derivatives: bool) -> tuple[Pieces, float]:
        """The table, and the largest error of its values before they were rounded."""
        left, right, goal = self._knots[:-1], self._knots[1:], _MARGIN * self._tolerance
        before = torch.full_like(left, math.inf)  # The error of each one's parent's derivatives.
        kept: list[tuple[Tensor, Tensor, Tensor]] = []
        for halvings in range(_MOST_HALVINGS + 1):
            terms, error, slopes = self._measure(left, right, halvings, derivatives)
            middle, wrong = self._rounded((left + right) / 2), error > goal
            divisible = (left < middle) & (middle < right) & (halvings < _MOST_HALVINGS)
            count = len(left) + sum(len(part[0]) for part in kept)
            if (stuck := wrong & ~divisible).any():
                self._refuse(middle[stuck], error[stuck], "where it jumps or is too steep")
            if count + wrong.sum() > self._most:
                self._refuse(middle, error, f"with {count:,} pieces, and {self._most:,} at most")
            halve = wrong | (divisible & (slopes > goal) & (slopes < before / 2))
            halve = halve if count + halve.sum() <= self._most // 4 else wrong
            kept.append((left[~halve], terms[~halve], error[~halve]))
            if not halve.any():
                break
            left, right = (
                torch.cat([left[halve], middle[halve]]),
                torch.cat([middle[halve], right[halve]]),
            )
            before = slopes[halve].repeat(2)
        left, terms, error = map(torch.cat, zip(*kept, strict=True))
        return self._with_tails(*left.sort(), terms), float(error.max())

    def verify(self, pieces: Pieces, sampled: float) -> Errors:
        """Through the core and in the table's own type, on the knots and at new points between."""
        knots, worst = pieces.origins[1:].double(), torch.zeros(3, dtype=torch.float64)
        inside = torch.lerp(knots[:-1, None], knots[1:, None], _evenly(7, 0.5))
        points = self._rounded(torch.cat([knots, inside.flatten()]))
        for x in torch.split(points, self._points_at_once):
            own = x.to(self._curve.dtype)
            found = torch.stack([pieces._replace(order=k).evaluate(own) for k in range(3)])
            gaps = (found - self._curve.jets(x)).abs().amax(2)
            if not gaps[0].max() <= self._tolerance:
                self._refuse(x, gaps[0], f"once it is rounded to {self._type}")
            worst = worst.maximum(gaps.amax(1))
        value, first, second = worst.tolist()
        return Errors(max(value, sampled), first, second)

    @property
    def _points_at_once(self) -> int:
        return max(1, min(_CHUNK // self._width, 2 * _SAMPLES_IN_ALL))

    def _measure(
        self, left: Tensor, right: Tensor, halvings: int, derivatives: bool
    ) -> Iterator[Tensor]:
        """Each piece's terms, the error of its values, and that of its derivatives."""
        samples = max(_SAMPLES, _SAMPLES_IN_ALL // _FIRST_PIECES >> halvings)
        u, size, parts = _evenly(samples, _PHASE), max(1, self._points_at_once // samples), []
        for start, end in zip(torch.split(left, size), torch.split(right, size), strict=True):
            terms = self._terms(start, end)
            values = self._curve.values(torch.lerp(start[:, None], end[:, None], u).flatten())
            self._check_precision(values)
            error = _gap(_powers(u, 0) @ terms, values)
            slopes = self._slopes_error(start, end, terms) if derivatives else 0 * error
            parts.append((terms.to(self._curve.dtype), error, slopes))
        return map(torch.cat, zip(*parts, strict=True))

    def _terms(self, left: Tensor, right: Tensor) -> Tensor:
        """(P, 6, width). Differences come first, so that large values do not cancel in the sums."""
        scales = (right - left).unsqueeze(1) ** torch.arange(3).view(3, 1, 1)
        start, end = (self._curve.jets(x) * scales for x in (left, right))
        end[0] -= start[0]
        return left.new_tensor(_HERMITE) @ torch.cat([start, end]).transpose(0, 1)

    def _slopes_error(self, left: Tensor, right: Tensor, terms: Tensor) -> Tensor:
        u, step = left.new_tensor(_PEAKS), (right - left).view(-1, 1, 1)
        jets = self._curve.jets(torch.lerp(left[:, None], right[:, None], u).flatten())
        first, second = (_gap(_powers(u, k) @ terms / step**k, jets[k]) for k in (1, 2))
        return first.maximum(second)

    def _with_tails(self, left: Tensor, order: Tensor, terms: Tensor) -> Pieces:
        ends = self._knots[[0, -1]]
        tails = terms.new_zeros(2, *terms.shape[1:])
        tails[:, :2] = self._curve.jets(ends)[:2].transpose(0, 1)
        origins = torch.cat([ends[:1], left, ends[1:]]).to(terms.dtype)
        return Pieces(origins, torch.cat([tails[:1], terms[order], tails[1:]]))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._curve.dtype).double()

    def _check_precision(self, values: Tensor) -> None:
        largest = float(values.abs().max())
        if self._tolerance < (finest := torch.finfo(self._curve.dtype).eps * largest):
            wider = ", or tabulate net.double()" if self._curve.dtype == torch.float32 else ""
            raise InvalidValueError(
                f"a tolerance of {self._tolerance:g} is finer than {self._type} can tell at values "
                f"of {largest:.3g}; raise it to well over {finest:.1g}{wider}"
            )

    def _refuse(self, x: Tensor, errors: Tensor, when: str) -> NoReturn:
        worst = errors.argmax()
        raise InvalidValueError(
            f"the net cannot be tabulated to a tolerance of {self._tolerance:g}: the table is off "
            f"by {errors[worst]:.2g} near {x[worst]:.6g}, {when}; raise the tolerance, narrow the "
            "range, or use a smoother net"
        )


def _evenly(count: int, phase: float) -> Tensor:
    return (torch.arange(count, dtype=torch.float64) + phase) / count


def _powers(u: Tensor, order: int) -> Tensor:
    """(len(u), 6): the derivative of this order of 1, u, ..., u^5."""
    return torch.stack([math.perm(p, order) * u ** max(p - order, 0) for p in range(6)], 1)


def _gap(found: Tensor, expected: Tensor) -> Tensor:
    """By piece."""
    return (found - expected.view(found.shape)).abs().amax((1, 2))
