"""Runs a built-in network on the core's fused layers, on the CPU, with no capture.

A twin of the network shares all its parameters and buffers, and has a faster call in place of each
layer that has one. So a model stays only its maths, which is what export and the tests read.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from longtail.graph import layers
from longtail.graph.lazy import made
from longtail.graph.repeats import Flat, Repeats
from longtail.models.layers import Dice, Dropout, PairProducts
from longtail.models.schema import Inputs

_WIDEST_ON_REPEATS = 256  # Beyond it, a whole product in bfloat16 should be the faster.

_Layer = Callable[[Tensor], Tensor]


class FusedNetwork:
    """Gives what `net` gives, but for rounding. It draws the same dropout."""

    def __init__(self, net: nn.Module) -> None:
        self._original, self._halved = net, False
        self._copies: list[nn.Module] = []
        self._net = self._twin(net)

    def __call__(self, inputs: Inputs, halved: bool = False) -> Any:
        """Runs the network. If `halved`, ordinary products are in bfloat16."""
        training, self._halved = self._original.training, halved
        for module in self._copies:
            vars(module)["training"] = training
        return self._net(_FusedInputs(*inputs))

    def _twin(self, module: nn.Module) -> nn.Module:
        self._copies.append(twin := copy.copy(module))
        vars(twin)["_modules"] = {
            name: self._twin(one) for name, one in module._modules.items() if one is not None
        }
        if isinstance(module, nn.Sequential):
            vars(twin)["forward"] = functools.partial(_in_turn, list(_fused(module, twin)))
        elif isinstance(module, nn.Linear):
            vars(twin)["forward"] = functools.partial(self._linear, module)
        elif isinstance(module, nn.BatchNorm1d):
            vars(twin)["forward"] = functools.partial(_norm, module)
        elif isinstance(module, PairProducts):
            vars(twin)["forward"] = _pair_products
        return twin

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        too_wide = self._halved and layer.out_features > _WIDEST_ON_REPEATS
        if isinstance(x, Flat) and not too_wide and (out := x.linear(layer)) is not None:
            return out
        return layers.linear(made(x), layer, self._halved)


def _fused(module: nn.Sequential, twin: nn.Module) -> Iterator[_Layer]:
    """Yields the twin's layers, with one call for each norm, activation and dropout in a row."""
    rest = list(module)
    while rest:
        match rest:
            case [nn.BatchNorm1d() as norm, nn.ReLU(), Dropout() as dropout, *rest]:
                yield functools.partial(_norm_relu_dropout, norm, dropout)
            case [Dice() as dice, Dropout() as dropout, *rest]:
                yield functools.partial(_dice_dropout, dice, dropout)
            case [_, *rest]:
                yield [*twin.children()][-len(rest) - 1]


class _FusedInputs(Inputs):
    """Inputs whose `flat` is not made unless something other than a linear layer reads it."""

    def flat(self) -> Tensor:
        vectors = self.embeddings
        return vectors.beside(self.numbers) if isinstance(vectors, Repeats) else super().flat()


def _in_turn(calls: Sequence[_Layer], x: Tensor) -> Tensor:
    for call in calls:
        x = call(x)
    return x


def _pair_products(e: Tensor) -> Tensor:
    return 0.5 * (e.fm() if isinstance(e, Repeats) else layers.fm(e))


def _suits(norm: nn.BatchNorm1d, x: Tensor) -> bool:
    return x.ndim == 2 and (norm.training or not torch.is_grad_enabled())


def _mask(dropout: Dropout, x: Tensor) -> layers.Mask:
    if not (dropout.training and dropout._dropped):
        return layers.KEEP_ALL
    return layers.Mask(layers.random_int16(x.numel()), dropout._lowest_kept, dropout._gain)


def _norm(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    return layers.batch_norm(made(x), norm) if norm.affine and _suits(norm, x) else norm.forward(x)


def _norm_relu_dropout(norm: nn.BatchNorm1d, dropout: Dropout, x: Tensor) -> Tensor:
    if not _suits(norm, x):
        return dropout.forward(norm.forward(x).relu_())
    return layers.batch_norm(made(x), norm, True, _mask(dropout, x))


def _dice_dropout(dice: Dice, dropout: Dropout, x: Tensor) -> Tensor:
    if not _suits(dice.norm, x):
        return dropout.forward(dice.forward(x))
    return layers.dice(x, dice.norm, dice.alpha, _mask(dropout, x))
