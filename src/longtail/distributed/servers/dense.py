"""The dense network on the servers: each keeps some whole parameters, with their optimizer state.

Batch norm's running statistics are server 0's. A worker sends those of its batch alone, and the
server folds them in, so they follow all the batches as they do in one process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from longtail.errors import InvalidValueError
from longtail.models.layers import NORM_MOMENTUM

Floats: TypeAlias = NDArray[np.float32]
Statistics: TypeAlias = list[Floats | None]
"""For each batch norm that ran, its mean and its variance, stacked."""

_SETTLED = 1000  # A count of batches at which a trainer leaves the momentum at `NORM_MOMENTUM`.


class DenseGradients(NamedTuple):
    """The gradients of those of a server's parameters that backward `reached`, end to end."""

    values: Floats
    reached: list[bool]


def dealt(model: nn.Module, servers: int) -> list[list[nn.Parameter]]:
    """Deals the trainable parameters, the largest first, each to the server that has the least."""
    hands: list[list[nn.Parameter]] = [[] for _ in range(servers)]
    loads = [0] * servers
    for parameter in sorted(model.parameters(), key=lambda one: -one.numel()):
        if parameter.requires_grad:
            hands[lightest := loads.index(min(loads))].append(parameter)
            loads[lightest] += parameter.numel()
    return hands


def flattened(tensors: Sequence[Tensor]) -> Floats:
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(flat).numpy() if flat else np.empty(0, np.float32)


@torch.no_grad()
def assign(parameters: Sequence[Tensor], values: Floats) -> None:
    for parameter, part in zip(parameters, _parts(values, parameters), strict=True):
        parameter.copy_(part)


def take_gradients(parameters: Sequence[Tensor]) -> DenseGradients:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    values = flattened([grad.to_dense() for grad in grads if grad is not None])
    return DenseGradients(values, [grad is not None for grad in grads])


def give_gradients(parameters: Sequence[Tensor], gradients: DenseGradients) -> None:
    reached = [one for one, was in zip(parameters, gradients.reached, strict=True) if was]
    for parameter, grad in zip(reached, _parts(gradients.values, reached), strict=True):
        parameter.grad = grad


def _parts(values: Floats, like: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.split(torch.tensor(values), [one.numel() for one in like]) if like else ()
    return [part.view(one.shape).to(one.dtype) for part, one in zip(parts, like, strict=True)]


class Norms:
    """A model's batch norms. No other buffer may change in training."""

    def __init__(self, model: nn.Module) -> None:
        modules = (one for one in model.modules() if isinstance(one, nn.BatchNorm1d))
        self._model = model
        self._norms: list[Any] = [one for one in modules if one.track_running_stats]

    def clear(self) -> None:
        """Resets a worker's running statistics before a step, so they hold that batch's alone."""
        for norm in self._norms:
            norm.running_mean.zero_(), norm.running_var.zero_()
            norm.num_batches_tracked.fill_(_SETTLED)
            norm.momentum = NORM_MOMENTUM

    def take(self) -> Statistics:
        """Returns the statistics of a worker's batch, after its step."""
        return list(map(_statistics, self._norms))

    def give(self, statistics: Statistics) -> None:
        """Folds a batch's statistics into the server's. The first few are averaged evenly."""
        for norm, both in zip(self._norms, statistics, strict=True):
            if both is not None:
                weight = max(NORM_MOMENTUM, 1 / int(norm.num_batches_tracked.add_(1)))
                mean, variance = torch.tensor(both)
                norm.running_mean.lerp_(mean, weight), norm.running_var.lerp_(variance, weight)

    def other_buffers(self) -> dict[str, Tensor]:
        own = {id(buffer) for norm in self._norms for buffer in norm.buffers()}
        return {n: one.clone() for n, one in self._model.named_buffers() if id(one) not in own}

    def check_unchanged(self, before: dict[str, Tensor]) -> None:
        """Raises if any buffer has changed since `other_buffers` gave `before`."""
        for name, now in self.other_buffers().items():
            if name not in before or not torch.equal(now, before[name]):
                raise InvalidValueError(
                    f"the network changes its buffer {name!r} as it trains, and servers cannot "
                    "merge the workers' changes; make it a parameter, or train without --ray"
                )


def _statistics(norm: Any) -> Floats | None:
    if not (runs := int(norm.num_batches_tracked) - _SETTLED):
        return None
    both = torch.stack([norm.running_mean, norm.running_var])
    return (both / (1 - (1 - NORM_MOMENTUM) ** runs)).numpy()
