"""Layers whose forward and backward are the core's kernels, for float32 on the CPU.

Unlike `lt.compile`, they need no capture, so they are fast from the first call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longtail._core import current_isa, dense
from longtail.cpus import cpu_flags
from longtail.torch_internals import advance_twister, to_dlpack

# Where the core's product has been measured to beat torch's, whose AVX-512 is only fast on Intel.
PRODUCT_INSTRUCTION_SETS = ("avx2", "avx512") if "AuthenticAMD" in cpu_flags() else ("avx2",)
_FEWEST_OUTPUTS = 8


class Mask(NamedTuple):
    """A dropout. Elements that draw less than `lowest_kept` go, and `gain` scales the rest."""

    draws: Tensor | None = None
    lowest_kept: int = 0
    gain: float = 1

    def for_core(self) -> tuple[Any, int, float]:
        return capsule(self.draws), self.lowest_kept, self.gain


KEEP_ALL = Mask()


def linear(x: Tensor, layer: nn.Linear, halved: bool = False) -> Tensor:
    """As the layer itself. If `halved`, the product's factors are bfloat16."""
    if layer.out_features < _FEWEST_OUTPUTS:
        return nn.functional.linear(x, layer.weight, layer.bias)
    if halved:
        out = nn.functional.linear(x.bfloat16(), layer.weight.bfloat16()).float()
        return out if layer.bias is None else out.add_(layer.bias)
    if x.ndim == 2 and current_isa() in PRODUCT_INSTRUCTION_SETS:
        return applied(_Linear, x, layer.weight, layer.bias)
    return nn.functional.linear(x, layer.weight, layer.bias)


def batch_norm(
    x: Tensor, layer: nn.BatchNorm1d, relu: bool = False, mask: Mask = KEEP_ALL
) -> Tensor:
    """As the layer, for (B, columns); then any ReLU and dropout. Backward needs training mode."""
    activation = dense.Activation.RELU if relu else dense.Activation.NONE
    return applied(_BatchNorm, x, layer.weight, layer.bias, layer, activation, mask)


def dice(x: Tensor, layer: nn.BatchNorm1d, alpha: Tensor, mask: Mask = KEEP_ALL) -> Tensor:
    """As `batch_norm`, but it gives `x * (alpha + layer(x).sigmoid() * (1 - alpha))`."""
    return applied(_BatchNorm, x, alpha, alpha.detach(), layer, dense.Activation.DICE, mask)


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
    dense.product(*sides, capsule(bias), False, None, to_dlpack(out), None, torch.get_num_threads())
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


def _statistics(x: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Returns the mean and 1 / the deviation. In training, it updates the running ones."""
    running = layer.running_mean, layer.running_var
    if not layer.training:
        return running[0], (running[1] + layer.eps).rsqrt_()
    layer.num_batches_tracked.add_(1)
    found = torch.empty(x.shape[1]), torch.empty(x.shape[1])
    given, mean, variance, *out = map(to_dlpack, (x, *running, *found, *running))
    dense.batch_statistics(
        given, mean, variance, layer.momentum, layer.eps, out, torch.get_num_threads()
    )
    return found


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        (layer, ctx.activation, ctx.mask), x = rest, by_rows(x)
        saved, y = (x, *_statistics(x, layer), weight, bias), torch.empty(x.shape)
        ctx.save_for_backward(*saved)
        given, *vectors, out = map(to_dlpack, (*saved, y))
        mask, threads = ctx.mask.for_core(), torch.get_num_threads()
        dense.normalize(given, vectors, ctx.activation, mask, out, threads)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, others = torch.empty(grad.shape), torch.empty(2, grad.shape[1])
        x, *vectors, given = map(to_dlpack, (*ctx.saved_tensors, by_rows(grad)))
        mask, results = ctx.mask.for_core(), (to_dlpack(x_grad), to_dlpack(others))
        dense.norm_backward(
            x, vectors, ctx.activation, mask, given, *results, torch.get_num_threads()
        )
        return x_grad, others[1], others[0], None, None, None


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
