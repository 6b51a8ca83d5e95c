"""The core's three passes over a table, each differentiable any number of times.

With G the derivative of some order, `Pool` and `Project` are the gradients of the one sum of
weights[i, c] * G(x[i])[m] * pooled[bag of i, c, m]. So their own gradients are these two again.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail._core import tabulated as core

Offsets = NDArray[np.int64]


class Pieces(NamedTuple):
    """(P + 2,) origins and (P + 2, 6, width) coefficients, as in csrc/tabulated/kernels.h."""

    origins: Tensor
    coefficients: Tensor
    order: int = 0

    @property
    def next(self) -> "Pieces":
        return self._replace(order=self.order + 1)

    def evaluate(self, x: Tensor) -> Tensor:
        """(N,) to (N, width), outside autograd."""
        out = x.new_empty(x.shape[0], self.coefficients.shape[2])
        given = *self._arrays(), (0, self.origins.shape[0]), self.order, _array(x)[:, None]
        core.evaluate(*given, out.numpy(), torch.get_num_threads())
        return out

    def traceable(self, x: Tensor) -> Tensor:
        """The same in torch's own operators, for other devices and for ONNX."""
        origins, last = self.origins, self.origins.shape[0] - 1
        piece, left = torch.zeros_like(x, dtype=torch.int64), last
        while left > 1:
            ahead = piece + left // 2
            piece, left = ahead.where(origins[ahead] <= x, piece), left - left // 2
        piece = piece + (x > origins[last])
        one = origins.new_ones(1)
        scale = torch.cat([one, 1 / (origins[2:] - origins[1:-1]), one])[piece, None]
        u, terms = (x - origins[piece])[:, None] * scale, self.coefficients[piece].unbind(1)
        for _ in range(min(self.order, len(terms))):
            terms = tuple(power * scale * term for power, term in enumerate(terms))
            terms = (*terms[1:], terms[0])
        out = terms[-1]
        for term in reversed(terms[:-1]):
            out = out * u + term
        return out

    def _arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return _array(self.origins), _array(self.coefficients)


def evaluate(pieces: Pieces, x: Tensor) -> Tensor:
    """(N,) to (N, width)."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return pieces.evaluate(x)
    out: Tensor = _Evaluate.apply(pieces, x)  # type: ignore[no-untyped-call]
    return out


def pool(pieces: Pieces, x: Tensor, weights: Tensor, offsets: Offsets) -> Tensor:
    """(N,) and (N, C) to (B, C, width)."""
    out: Tensor = _Pool.apply(pieces, x, weights, offsets)  # type: ignore[no-untyped-call]
    return out


def _project(pieces: Pieces, x: Tensor, pooled: Tensor, offsets: Offsets) -> Tensor:
    """(N,) and (B, C, width) to (N, C)."""
    out: Tensor = _Project.apply(pieces, x, pooled, offsets)  # type: ignore[no-untyped-call]
    return out


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Pieces, x: Tensor) -> Tensor:
        ctx.pieces = pieces
        ctx.save_for_backward(x)
        return pieces.evaluate(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors
        alone = np.arange(len(x) + 1, dtype=np.int64)
        return None, _project(ctx.pieces.next, x, grad.unsqueeze(1), alone).squeeze(1)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Pieces, x: Tensor, weights: Tensor, offsets: Offsets) -> Tensor:
        ctx.pieces, ctx.offsets = pieces, offsets
        ctx.save_for_backward(x, weights)
        out = x.new_empty(len(offsets) - 1, weights.shape[1], pieces.coefficients.shape[2])
        given = *pieces._arrays(), pieces.order, _array(x), offsets
        core.pool(*given, _array(weights), out.numpy(), torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), grad = ctx.saved_tensors, grad.contiguous()
        of_weights = _project(ctx.pieces, x, grad, ctx.offsets) if ctx.needs_input_grad[2] else None
        return None, _of_x(ctx, x, weights, grad), of_weights, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Pieces, x: Tensor, pooled: Tensor, offsets: Offsets) -> Tensor:
        ctx.pieces, ctx.offsets = pieces, offsets
        ctx.save_for_backward(x, pooled)
        out = x.new_empty(len(x), pooled.shape[1])
        given = *pieces._arrays(), pieces.order, _array(x), offsets
        core.project(*given, out.numpy(), _array(pooled), torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, pooled = ctx.saved_tensors
        of_pooled = pool(ctx.pieces, x, grad, ctx.offsets) if ctx.needs_input_grad[2] else None
        return None, _of_x(ctx, x, grad, pooled), of_pooled, None


def _of_x(ctx: Any, x: Tensor, weights: Tensor, pooled: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[1]:
        return None
    return (weights * _project(ctx.pieces.next, x, pooled, ctx.offsets)).sum(1)


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().numpy(force=True)
