"""Layers whose forward and backward are the core's kernels, for float32 on the CPU.

Unlike `lt.compile`, they need no capture, so they are fast from the first call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longtail._core import current_isa, dense
from longtail.cpus import cpu_flags
from longtail.torch_internals import advance_twister, to_dlpack

# Where the core's product has been measured to beat torch's, whose AVX-512 is only fast on Intel.
PRODUCT_INSTRUCTION_SETS = ("avx2", "avx512") if "AuthenticAMD" in cpu_flags() else ("avx2",)
_HAS_AMX = "amx_bf16" in cpu_flags()  # Only torch's products use it.
_FEWEST_OUTPUTS = 8
NORM_SUMS = 3  # How many batch norm's backward takes over each column.


class Mask(NamedTuple):
    """A dropout. Elements that draw less than `lowest_kept` go, and `gain` scales the rest."""

    draws: Tensor | None = None
    lowest_kept: int = 0
    gain: float = 1

    def for_core(self) -> tuple[Any, int, float]:
        return capsule(self.draws), self.lowest_kept, self.gain


KEEP_ALL = Mask()


class Statistics(NamedTuple):
    """What batch norm needs to know of a whole batch, to work on a part of it.

    Attributes:
        inverse: 1 / the deviation.
        means: over the batch, of the sums that backward takes.
        sums: while those are unknown, a leaf whose gradient gets the part's sums.
    """

    mean: Tensor
    inverse: Tensor
    means: Tensor | None = None
    sums: Tensor | None = None


def linear(x: Tensor, layer: nn.Linear, halved: bool = False) -> Tensor:
    """As the layer itself. If `halved`, the product's factors are bfloat16."""
    if layer.out_features < _FEWEST_OUTPUTS:
        return nn.functional.linear(x, layer.weight, layer.bias)
    if halved and not core_halves():
        out = nn.functional.linear(x.bfloat16(), layer.weight.bfloat16()).float()
        return out if layer.bias is None else out.add_(layer.bias)
    if not halved and current_isa() not in PRODUCT_INSTRUCTION_SETS:
        return nn.functional.linear(x, layer.weight, layer.bias)
    out = applied(_Linear, by_rows(x.flatten(0, -2)), layer.weight, layer.bias, halved)
    return out if x.ndim == 2 else torch.unflatten(out, 0, x.shape[:-1])


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies matrices and adds any bias, with no backward. The core does where it is faster."""
    if a.is_cpu and a.dtype == torch.float32 and current_isa() in PRODUCT_INSTRUCTION_SETS:
        return _product(a, b, False, bias)
    return a @ b if bias is None else torch.addmm(bias, a, b)


def core_halves() -> bool:
    """Whether products in bfloat16 are the core's, which round as they pack and need no casts."""
    return dense.can_halve() and not _HAS_AMX


def batch_norm(
    x: Tensor,
    layer: nn.BatchNorm1d,
    relu: bool = False,
    mask: Mask = KEEP_ALL,
    whole: Statistics | None = None,
) -> Tensor:
    """As the layer, for (B, columns); then any ReLU and dropout. Backward needs training mode."""
    activation = dense.Activation.RELU if relu else dense.Activation.NONE
    return _normalized(x, layer, layer.weight, layer.bias, activation, mask, whole)


def dice(
    x: Tensor,
    layer: nn.BatchNorm1d,
    alpha: Tensor,
    mask: Mask = KEEP_ALL,
    whole: Statistics | None = None,
) -> Tensor:
    """As `batch_norm`, but it gives `x * (alpha + layer(x).sigmoid() * (1 - alpha))`."""
    return _normalized(x, layer, alpha, alpha.detach(), dense.Activation.DICE, mask, whole)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each column's mean and biased variance."""
    mean, inverse = _measured(by_rows(x), *torch.zeros(2, x.shape[1]), momentum=0, eps=0)
    return mean, inverse.pow_(-2)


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


def _product(a: Tensor, b: Tensor, halved: bool, bias: Tensor | None = None) -> Tensor:
    out, threads = torch.empty(a.shape[0], b.shape[1]), torch.get_num_threads()
    sides = to_dlpack(a), False, to_dlpack(b), False
    dense.product(*sides, capsule(bias), False, None, to_dlpack(out), None, threads, halved)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, halved: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.halved = halved
        return _product(x, weight.T, halved, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed, grad = ctx.saved_tensors, ctx.needs_input_grad, by_rows(grad)
        return (
            _product(grad, weight, ctx.halved) if needed[0] else None,
            _product(grad.T, x, ctx.halved) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            None,
        )


def _measured(x: Tensor, *running: Tensor, momentum: float, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the mean and 1 / the deviation, and updates the running mean and variance."""
    found = torch.empty(x.shape[1]), torch.empty(x.shape[1])
    given, mean, variance, *out = map(to_dlpack, (x, *running, *found, *running))
    dense.batch_statistics(given, mean, variance, momentum, eps, out, torch.get_num_threads())
    return found


def _statistics(x: Tensor, layer: Any) -> Statistics:
    running = layer.running_mean, layer.running_var
    if not layer.training:
        return Statistics(running[0], (running[1] + layer.eps).rsqrt_())
    layer.num_batches_tracked.add_(1)
    return Statistics(*_measured(x, *running, momentum=layer.momentum, eps=layer.eps))


def _normalized(
    x: Tensor,
    layer: nn.BatchNorm1d,
    weight: Tensor,
    bias: Tensor,
    activation: dense.Activation,
    mask: Mask,
    whole: Statistics | None,
) -> Tensor:
    x = by_rows(x)
    mean, inverse, means, sums = whole or _statistics(x.detach(), layer)
    return applied(_BatchNorm, x, mean, inverse, weight, bias, sums, means, activation, mask)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        *saved, _, ctx.means, ctx.activation, ctx.mask = given
        ctx.save_for_backward(*saved)
        y = torch.empty(saved[0].shape)
        dense.normalize(*_norm_for_core(ctx, saved), to_dlpack(y), torch.get_num_threads())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, grad, threads = ctx.saved_tensors, by_rows(grad), torch.get_num_threads()
        if (means := ctx.means) is None:
            sums = torch.empty(NORM_SUMS, grad.shape[1])
            dense.norm_sums(*_norm_for_core(ctx, saved), to_dlpack(grad), to_dlpack(sums), threads)
            means = sums / len(grad)
        else:
            sums = means * len(grad)  # Over all the parts, that adds up to the batch's.
        if (x_grad := torch.empty(grad.shape) if ctx.needs_input_grad[0] else None) is not None:
            given, known, out = map(to_dlpack, (grad, means, x_grad))
            dense.norm_backward(*_norm_for_core(ctx, saved), given, known, out, threads)
        asked = sums if ctx.needs_input_grad[5] else None
        return x_grad, None, None, sums[1], sums[0], asked, None, None, None


def _norm_for_core(ctx: Any, saved: Sequence[Tensor]) -> tuple[Any, Any, Any, Any]:
    x, *vectors = map(to_dlpack, saved)
    return x, vectors, ctx.activation, ctx.mask.for_core()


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
