"""The net that a table is to follow, in float64, with its first two derivatives."""

import copy
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from longtail.errors import InvalidTypeError, InvalidValueError

Net = Callable[[Tensor], Tensor]


class Curve:
    """A module is copied, so its mode, type and gradients stay as they are.

    Attributes:
        dtype: of its table: float32 for a module with weights of 32 bits or fewer, else float64.
    """

    def __init__(self, net: Net) -> None:
        if not callable(net):
            raise InvalidTypeError(f"net must be a torch module or a function, not {net!r}")
        self.dtype = torch.float64
        if isinstance(net, nn.Module):
            tensors = itertools.chain(net.parameters(), net.buffers())
            if any(one.is_floating_point() and one.dtype != torch.float64 for one in tensors):
                self.dtype = torch.float32
            net = copy.deepcopy(net).to("cpu", torch.float64).eval().requires_grad_(False)
        self._net = net

    def values(self, x: Tensor) -> Tensor:
        """(N,) to (N, width)."""
        with torch.no_grad():
            return _finite(self._call(x), x, "value")

    def jets(self, x: Tensor) -> Tensor:
        """(N,) to (3, N, width): the value, and the first and the second derivative."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = _finite(self._call(x), x, "value")
            first = _finite(_derivative(value, x), x, "first derivative")
            second = _finite(_derivative(first, x), x, "second derivative")
        return torch.stack([value, first, second]).detach()

    def _call(self, x: Tensor) -> Tensor:
        try:
            y = self._net(x.unsqueeze(1).clone())  # It may work in place.
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InvalidValueError(
                f"the net failed on float64 numbers of shape {(len(x), 1)}: {error}. It must map "
                "(N, 1) to (N, width); give a net that has weights as a module, not as a function"
            ) from error
        if not isinstance(y, Tensor) or not y.is_floating_point():
            found = y.dtype if isinstance(y, Tensor) else type(y).__name__
            raise InvalidTypeError(f"the net must return a tensor of floats, not {found}")
        if y.shape[:1] != x.shape or not y.numel():
            raise InvalidValueError(
                f"the net maps {(len(x), 1)} to {tuple(y.shape)}; it must give ({len(x)}, width)"
            )
        return y.reshape(len(x), -1).double()


def _derivative(y: Tensor, x: Tensor) -> Tensor:
    """Of all columns at once: the gradient of <v, y> is linear in v, with dy/dx as its factors.

    Forward mode would be quicker, but fewer operators and no plain `autograd.Function` have it.
    """
    v = torch.zeros_like(y, requires_grad=True)
    return _gradient(_gradient(y, x, v), v, torch.ones_like(x))


def _gradient(of: Tensor, by: Tensor, cotangent: Tensor) -> Tensor:
    if not of.requires_grad:
        return torch.zeros_like(by)
    return torch.autograd.grad(of, by, cotangent, create_graph=True, materialize_grads=True)[0]


def _finite(y: Tensor, x: Tensor, what: str) -> Tensor:
    if not (finite := y.isfinite().all(1)).all():
        raise InvalidValueError(
            f"the net's {what} is not finite at {x.detach()[~finite][0]:.6g}; "
            "choose a range in which it is"
        )
    return y
