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

from longtail._core import dense
from longtail.data.batch import Batch
from longtail.graph import layers
from longtail.models.layers import Dropout, PairProducts
from longtail.models.schema import Inputs
from longtail.torch_internals import pytree

_MOST_DISTINCT = 0.6  # The share of a batch's vectors up to which multiplying each once is faster.
_FEWEST_FIELDS = 4

_Layer = Callable[[Tensor], Tensor]


class FusedNetwork:
    """Gives what `net` gives, but for rounding. It draws the same dropout.

    Args:
        fields: for each of the network's fields, the position of its feature in a batch.
    """

    def __init__(self, net: nn.Module, fields: Sequence[int]) -> None:
        self._fields, self._original = fields, net
        self._copies: list[nn.Module] = []
        self._net = self._twin(net)

    def __call__(self, inputs: Inputs, batch: Batch) -> Any:
        training = self._original.training
        for module in self._copies:
            vars(module)["training"] = training
        if len(self._fields) >= _FEWEST_FIELDS and len(batch):
            ids = batch.keys, batch.offsets, batch.weights, len(batch), batch.distinct
            repeats = dense.Repeats(self._fields, *ids, torch.get_num_threads())
            # Scoring always goes one way, so that a row's score does not depend on its batch.
            if not training or repeats.distinct < _MOST_DISTINCT * len(batch) * repeats.fields:
                repeated = layers.RepeatedVectors(inputs.embeddings, repeats)
                inputs = _RepeatedInputs(repeated.vectors, *inputs[1:])
                inputs.repeated = repeated
        return self._net(inputs)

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


class _RepeatedInputs(Inputs):
    """Inputs whose `flat` is not made unless something other than a linear layer reads it."""

    repeated: layers.RepeatedVectors | None = None  # A copy with other parts has none.

    def flat(self) -> Tensor:
        if self.repeated is None:
            return super().flat()
        flat = torch.empty(0).as_subclass(_Flat)
        flat.linear = functools.partial(self.repeated.linear, self.numbers)
        flat.made = functools.cache(super().flat)
        return flat


class _Flat(Tensor):
    """Stands for `made()` in any of torch's functions."""

    linear: Callable[[nn.Linear], Tensor]
    made: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(_made, (args, kwargs or {}))
        return func(*args, **kwargs)


def _made(x: Any) -> Any:
    return x.made() if isinstance(x, _Flat) else x


def _in_turn(calls: Sequence[_Layer], x: Tensor) -> Tensor:
    for call in calls:
        x = call(x)
    return x


def _pair_products(e: Tensor) -> Tensor:
    return 0.5 * layers.fm(e)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if isinstance(x, _Flat):
        return x.linear(layer)
    return layers.linear(x, layer) if x.ndim == 2 else layer.forward(x)


def _norm(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    return layers.batch_norm(_made(x), norm) if norm.training and x.ndim == 2 else norm.forward(x)


def _norm_relu_dropout(norm: nn.BatchNorm1d, dropout: Dropout, x: Tensor) -> Tensor:
    if not norm.training or x.ndim != 2:
        return dropout.forward(norm.forward(x).relu_())
    draws = dropout._draws(x.numel(), x.device) if dropout._dropped else None
    return layers.batch_norm(_made(x), norm, True, draws, dropout._lowest_kept, dropout._gain)
