"""Layers whose forward and backward are the core's kernels, for float32 on the CPU.

Unlike `lt.compile`, they need no capture, so they are fast from the first call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from longtail._core import current_isa, dense
from longtail.torch_internals import advance_twister, to_dlpack

# Where the core's product has been measured against torch's. Elsewhere torch multiplies.
PRODUCT_INSTRUCTION_SETS = ("avx2",)
_FEWEST_OUTPUTS = 8


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """As the layer itself, for (B, inputs)."""
    if current_isa() not in PRODUCT_INSTRUCTION_SETS or layer.out_features < _FEWEST_OUTPUTS:
        return nn.functional.linear(x, layer.weight, layer.bias)
    return applied(_Linear, x, layer.weight, layer.bias)


def batch_norm(
    x: Tensor,
    layer: nn.BatchNorm1d,
    relu: bool = False,
    draws: Tensor | None = None,
    lowest_kept: int = 0,
    gain: float = 1,
) -> Tensor:
    """As the layer in training, for (B, columns); then a ReLU, and with that a dropout.

    Args:
        draws: a random int16 for each element. Those below `lowest_kept` are dropped.
        gain: multiplies the others.
    """
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked.add_(1)
    ones = None if layer.affine else torch.ones(layer.num_features)
    affine = (layer.weight, layer.bias) if ones is None else (ones, torch.zeros_like(ones))
    return applied(_BatchNorm, x, *affine, layer, relu, draws, lowest_kept, gain)


def random_int16(count: int) -> Tensor:
    """Draws the int16s that `Dropout` would from torch's generator, several times as fast."""
    words = torch.empty((count + 3) // 4, dtype=torch.int64)
    advance_twister(lambda state, used: dense.twist(state, used, to_dlpack(words)))
    return words.view(torch.int16)[:count]


def fm(e: Tensor) -> Tensor:
    """`e.sum(1).square() - e.square().sum(1)`, for (B, F, D)."""
    return applied(_FM, e.contiguous())


def applied(function: Any, *arguments: Any) -> Tensor:
    """Calls an autograd function."""
    out: Tensor = function.apply(*arguments)
    return out


def capsule(x: Tensor | None) -> Any:
    return None if x is None else to_dlpack(x)


def by_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _product(a: Tensor, b: Tensor, turned: tuple[bool, bool], bias: Tensor | None = None) -> Tensor:
    out = torch.empty(a.shape[turned[0]], b.shape[not turned[1]])
    sides = to_dlpack(a), turned[0], to_dlpack(b), turned[1]
    dense.product(
        *sides, capsule(bias), False, None, to_dlpack(out), None, torch.get_num_threads()
    )
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, (False, True), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight, (False, False)) if needed[0] else None,
            _product(grad, x, (True, False)),
            grad.sum(0) if needed[2] else None,
        )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        (layer, relu, draws, lowest_kept, gain), threads = rest, torch.get_num_threads()
        x, y, statistics = by_rows(x), torch.empty(x.shape), torch.empty(2, x.shape[1]).unbind()
        running = layer.running_mean, layer.running_var
        found = (*statistics, *running)
        dense.batch_statistics(
            to_dlpack(x),
            to_dlpack(running[0]),
            to_dlpack(running[1]),
            layer.momentum,
            layer.eps,
            list(map(to_dlpack, found)),
            threads,
        )
        vectors = list(map(to_dlpack, (*statistics, weight, bias)))
        dense.normalize(
            to_dlpack(x), vectors, relu, gain, capsule(draws), lowest_kept, to_dlpack(y), threads
        )
        ctx.save_for_backward(x, y, *statistics, weight, bias)
        ctx.relu, ctx.gain = relu, gain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *vectors = map(to_dlpack, ctx.saved_tensors)
        x_grad, others = torch.empty(grad.shape), torch.empty(2, grad.shape[1])
        given, *results = map(to_dlpack, (by_rows(grad), x_grad, others))
        dense.norm_backward(
            x,
            vectors,
            ctx.relu,
            ctx.gain,
            y,
            given,
            results[0],
            results[1],
            torch.get_num_threads(),
        )
        return x_grad, others[1], others[0], *[None] * 5


class _FM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, e: Tensor) -> Tensor:
        ctx.save_for_backward(e)
        out = torch.empty(e.shape[0], e.shape[2])
        dense.fm(to_dlpack(e), to_dlpack(out), torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (e,) = ctx.saved_tensors
        out = torch.empty(e.shape)
        dense.fm_backward(to_dlpack(e), to_dlpack(grad), to_dlpack(out), torch.get_num_threads())
        return out
