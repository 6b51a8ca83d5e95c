"""Runs a built-in network on the core's fused layers, on the CPU, with no capture.

A twin of the network shares all its parameters and buffers, and has a faster call in place of each
layer that has one. So a model stays only its maths, which is what export and the tests read.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from longtail.graph import layers
from longtail.graph.attention import attend
from longtail.graph.lazy import made
from longtail.graph.repeats import Flat, Repeats
from longtail.models.history import Behaviours
from longtail.models.layers import Dice, Dropout, PairProducts
from longtail.models.schema import Inputs
from longtail.models.zoo.din import LocalActivation

_WIDEST_ON_REPEATS = 256  # Beyond it, a whole product in bfloat16 should be the faster.


class FusedNetwork:
    """Gives what `net` gives, but for rounding. It draws the same dropout.

    Attributes:
        twin: the module that it runs.
    """

    def __init__(self, net: nn.Module) -> None:
        self._original, self._halved = net, False
        self._copies: list[nn.Module] = []
        self.twin = self._twin(net)

    def __call__(self, inputs: Inputs, halved: bool = False) -> Any:
        """Runs the network. If `halved`, ordinary products are in bfloat16."""
        return self.in_mode(halved)(_FusedInputs(*inputs))

    def in_mode(self, halved: bool = False) -> nn.Module:
        """Returns the twin, in training mode if the network is."""
        training, self._halved = self._original.training, halved
        for module in self._copies:
            vars(module)["training"] = training
        return self.twin

    def _twin(self, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.BatchNorm1d) and module.affine:
            return FusedNorm(module)
        self._copies.append(twin := copy.copy(module))
        if isinstance(module, nn.Sequential):
            children = {str(n): one for n, one in enumerate(self._fused(list(module)))}
        else:
            named = module._modules.items()
            children = {name: self._twin(one) for name, one in named if one is not None}
        vars(twin)["_modules"] = children
        if isinstance(module, nn.Linear):
            vars(twin)["forward"] = functools.partial(self._linear, module)
        elif isinstance(module, PairProducts):
            vars(twin)["forward"] = _pair_products
        elif isinstance(module, LocalActivation):
            vars(twin)["interest"] = functools.partial(_interest, module)
        return twin

    def _fused(self, rest: list[nn.Module]) -> Iterator[nn.Module]:
        """Yields the layers' twins, with one for each norm, activation and dropout in a row."""
        while rest:
            match rest:
                case [nn.BatchNorm1d() as norm, nn.ReLU() as relu, Dropout() as dropout, *rest]:
                    yield FusedNorm(norm, relu, dropout)
                case [Dice() as dice, Dropout() as dropout, *rest]:
                    yield FusedNorm(dice, dropout)
                case [layer, *rest]:
                    yield self._twin(layer)

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        too_wide = self._halved and layer.out_features > _WIDEST_ON_REPEATS
        if isinstance(x, Flat) and not too_wide and (out := x.linear(layer)) is not None:
            return out
        return layers.linear(made(x), layer, self._halved)


class FusedNorm(nn.Module):
    """A network's own layers in one pass: batch norm, perhaps with ReLU and dropout; or Dice's.

    Attributes:
        plain: those layers in turn.
    """

    def __init__(self, *plain: nn.Module) -> None:
        super().__init__()
        self.plain = nn.Sequential(*plain)
        first = plain[0]
        self.norm: Any = first.norm if isinstance(first, Dice) else first
        self.dice = first if isinstance(first, Dice) else None
        self.dropout = plain[-1] if isinstance(plain[-1], Dropout) else None

    def forward(self, x: Tensor) -> Tensor:
        x = made(x)
        if x.ndim == 2 and (self.norm.training or not torch.is_grad_enabled()):
            return self.given(x, self._mask(x))
        out: Tensor = self.plain(x)
        return out

    def given(self, x: Tensor, mask: layers.Mask, whole: layers.Statistics | None = None) -> Tensor:
        """Runs on (B, columns) with this mask, and as a part of a larger batch if `whole`."""
        if self.dice:
            return layers.dice(x, self.norm, self.dice.alpha, mask, whole)
        return layers.batch_norm(x, self.norm, len(self.plain) > 1, mask, whole)

    def _mask(self, x: Tensor) -> layers.Mask:
        dropout = self.dropout
        if not (dropout and dropout.training and dropout._dropped):
            return layers.KEEP_ALL
        return layers.Mask(layers.random_int16(x.numel()), dropout._lowest_kept, dropout._gain)


class _FusedInputs(Inputs):
    """Inputs whose `flat` is not made unless something other than a linear layer reads it."""

    def flat(self) -> Tensor:
        vectors = self.embeddings
        return vectors.beside(self.numbers) if isinstance(vectors, Repeats) else super().flat()


def _pair_products(e: Tensor) -> Tensor:
    return 0.5 * (e.fm() if isinstance(e, Repeats) else layers.fm(e))


def _interest(module: LocalActivation, history: Behaviours) -> Tensor:
    events, lengths = history.real_events()[0], history.real.sum(1)
    return attend(events, lengths, history.target, module.unit, module.softmax)
