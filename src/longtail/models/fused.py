"""Runs a built-in network on the core's fused layers, for float32 on the CPU, with no capture.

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
from longtail.graph.repeats import Flat, Repeats, made
from longtail.models.layers import Dropout, PairProducts
from longtail.models.schema import Inputs

_Layer = Callable[[Tensor], Tensor]


class FusedNetwork:
    """Gives what `net` gives, but for rounding. It draws the same dropout."""

    def __init__(self, net: nn.Module) -> None:
        self._original = net
        self._copies: list[nn.Module] = []
        self._net = self._twin(net)

    def __call__(self, inputs: Inputs) -> Any:
        training = self._original.training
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
            vars(twin)["forward"] = functools.partial(_linear, module)
        elif isinstance(module, nn.BatchNorm1d):
            vars(twin)["forward"] = functools.partial(_norm, module)
        elif isinstance(module, PairProducts):
            vars(twin)["forward"] = _pair_products
        return twin


def _fused(module: nn.Sequential, twin: nn.Module) -> Iterator[_Layer]:
    """Yields the twin's layers, with one call for each batch norm, ReLU and dropout in a row."""
    rest = list(module)
    while rest:
        match rest:
            case [nn.BatchNorm1d() as norm, nn.ReLU(), Dropout() as dropout, *rest]:
                yield functools.partial(_norm_relu_dropout, norm, dropout)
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


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if isinstance(x, Flat) and (out := x.linear(layer)) is not None:
        return out
    x = made(x)
    return layers.linear(x, layer) if x.ndim == 2 else layer.forward(x)


def _norm(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    return layers.batch_norm(made(x), norm) if norm.training and x.ndim == 2 else norm.forward(x)


def _norm_relu_dropout(norm: nn.BatchNorm1d, dropout: Dropout, x: Tensor) -> Tensor:
    if not norm.training or x.ndim != 2:
        return dropout.forward(norm.forward(x).relu_())
    draws = layers.random_int16(x.numel()) if dropout._dropped else None
    return layers.batch_norm(made(x), norm, True, draws, dropout._lowest_kept, dropout._gain)
