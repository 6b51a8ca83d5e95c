"""Stand-ins for the layers in which rows meet, which give a part of a batch what the whole would.

Each is first shown all the parts, and is then settled. Until then it returns `unknown` values.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from longtail.graph import layers
from longtail.models.layers import Dropout

PIECE = 1 << 18  # Of a mask. A multiple of the four elements that one random word decides.
NORMS, _DROPOUTS = nn.modules.batchnorm._BatchNorm, (Dropout, nn.Dropout)


def meets_other_rows(module: nn.Module) -> bool:
    """Whether a module is a batch norm or an active dropout, which needs a stand-in."""
    return isinstance(module, NORMS) or (isinstance(module, _DROPOUTS) and module.p > 0)


def unknown(like: Tensor, *shape: int) -> Tensor:
    """Returns NaNs that take no memory."""
    return like.new_full((), torch.nan).expand(shape)


def is_unknown(x: Tensor) -> bool:
    """Whether `x` starts with NaN. A GPU is not asked, since that would wait for it."""
    return x.is_cpu and x.numel() > 0 and bool(x[(0,) * x.ndim].isnan())


class Norm:
    """A stand-in for batch norm, which uses the statistics of all parts.

    Attributes:
        whole: those statistics, once it is settled.
    """

    whole: layers.Statistics

    def __init__(self, module: Any) -> None:
        self.settled = False
        self._module = module
        self._moments: list[tuple[int, Tensor, Tensor]] = []  # Rows, mean, variance.

    def __call__(self, x: Tensor, part: int) -> Tensor:
        if not self.settled:
            self._measure(x.movedim(1, -1).flatten(0, -2).float())
            return unknown(x, *x.shape)
        y = layers.applied(_Standardise, x.movedim(1, -1).float(), *self.whole)
        if self._module.affine:
            y = torch.addcmul(self._module.bias, y, self._module.weight)
        return y.movedim(-1, 1).to(x.dtype)

    def _measure(self, rows: Tensor) -> None:
        if is_unknown(rows):
            nan = unknown(rows, rows.shape[1])
            self._moments.append((len(rows), nan, nan))
        elif len(rows) and rows.is_cpu:
            self._moments.append((len(rows), *layers.moments(rows)))
        elif len(rows):
            self._moments.append((len(rows), rows.mean(0), rows.var(0, correction=0)))

    def settle(self) -> bool:
        """Combines the last pass's statistics. Returns False if its inputs were not yet known."""
        moments, self._moments = self._moments, []
        self._count = sum(count for count, _, _ in moments)
        zero = (
            torch.zeros_like(moments[0][1]) if moments else torch.zeros(self._module.num_features)
        )
        mean = sum((n / self._count * own for n, own, _ in moments), zero)
        spreads = (n / self._count * (var + (own - mean) ** 2) for n, own, var in moments)
        self._var = sum(spreads, zero)
        self.whole = layers.Statistics(mean, torch.rsqrt(self._var + self._module.eps))
        self.settled = bool(self._var.isfinite().all())
        return self.settled

    def ask_for_sums(self) -> None:
        """Has the backward passes from now on add up the sums that its gradient needs."""
        sums = self._var.new_zeros(layers.NORM_SUMS, len(self._var))
        sums.grad = torch.zeros_like(sums)
        self.whole = self.whole._replace(sums=sums.requires_grad_())

    def adopt_sums(self) -> None:
        """Turns those sums into the means that later passes use."""
        assert self.whole.sums is not None
        assert self.whole.sums.grad is not None
        self.whole = self.whole._replace(
            means=self.whole.sums.grad / max(self._count, 1), sums=None
        )

    def update_running_statistics(self) -> None:
        """Updates the module's running statistics once, as a whole batch would have."""
        module = self._module
        if module.track_running_stats and self._count > 1:
            module.num_batches_tracked += 1
            weight = module.momentum
            weight = 1 / int(module.num_batches_tracked) if weight is None else weight
            module.running_mean.lerp_(self.whole.mean, weight)
            module.running_var.lerp_(self._var * (self._count / (self._count - 1)), weight)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *whole: Any) -> Tensor:
        mean, ctx.inverse, ctx.means, _ = whole
        y: Tensor = (x - mean).mul_(ctx.inverse)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (y,), means = ctx.saved_tensors, ctx.means
        if means is not None:
            x_grad = torch.addcmul(grad, y, means[1], value=-1).sub_(means[0]).mul_(ctx.inverse)
            return x_grad, None, None, None, None
        sums = grad.new_zeros(layers.NORM_SUMS, grad.shape[-1])
        sums[0], sums[1] = (each.flatten(0, -2).sum(0) for each in (grad, grad * y))
        return None, None, None, None, sums


class Mask:
    """A stand-in for dropout, with the mask that the module draws for all parts end to end."""

    def __init__(self, module: nn.Module) -> None:
        self.settled = False
        self._module = module
        self._lengths: dict[int, int] = {}

    def __call__(self, x: Tensor, part: int) -> Tensor:
        if not self.settled:
            self._lengths[part], self._like = x.numel(), x.new_empty(0)
            return unknown(x, *x.shape)
        mask: Tensor = self._kept[part].view(x.shape).to(x.dtype).mul_(self._scale)
        return x * mask

    def for_core(self, part: int) -> layers.Mask:
        """Returns a part's mask, as fused layers take it."""
        return layers.Mask(self._kept[part].to(torch.int16), 1, self._scale)

    def settle(self) -> bool:
        """Draws the mask, once the first pass has told the parts' sizes."""
        ends, module = list(itertools.accumulate(self._lengths.values())), self._module
        if isinstance(module, Dropout) and self._like.is_cpu and module._dropped:
            # Only there are the numbers the same when they are drawn a piece at a time.
            kept, self._scale = torch.empty(ends[-1], dtype=torch.bool), module._gain
            for piece in torch.split(kept, PIECE):
                torch.ge(layers.random_int16(len(piece)), module._lowest_kept, out=piece)
        else:
            drawn = type(module).forward(module, self._like.new_ones(ends[-1]))
            kept, self._scale = drawn > 0, float(drawn.max()) if len(drawn) else 0
        pieces = kept.view(torch.uint8).tensor_split(ends[:-1])
        self._kept = dict(zip(self._lengths, pieces, strict=True))
        self.settled = True
        return True
