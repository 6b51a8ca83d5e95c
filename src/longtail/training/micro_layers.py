"""One call of a batch norm or a dropout, made on a part of a batch as it would be on the whole."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from longtail.models.layers import Dropout

PIECE = 1 << 18  # Of a mask. A multiple of the four elements that one random word decides.


class Norm:
    """Batch norm by the statistics of all parts."""

    def __init__(self, module: Any, anchor: Tensor) -> None:
        self.settled = False
        self._module, self._anchor = module, anchor
        self._moments: list[tuple[int, Tensor, Tensor]] = []  # Rows, variance, mean.

    def __call__(self, x: Tensor, part: int) -> Tensor:
        rows = x.movedim(1, -1).float()
        if not self.settled:
            if len(rows := rows.flatten(0, -2)):
                mean = rows.mean(0)
                self._moments.append((len(rows), (rows - mean).square_().mean(0), mean))
            return torch.full_like(x, torch.nan)
        y: Tensor = _Standardise.apply(rows, self._anchor, self)  # type: ignore[no-untyped-call]
        if self._module.affine:
            y = torch.addcmul(self._module.bias, y, self._module.weight)
        return y.movedim(-1, 1).to(x.dtype)

    def settle(self) -> bool:
        """After a pass: take its statistics, unless the inputs were not yet known."""
        moments, self._moments = self._moments, []
        self._count = sum(count for count, _, _ in moments)
        zero = torch.zeros(())
        self.mean = sum((n / self._count * mean for n, _, mean in moments), zero)
        spreads = (n / self._count * (var + (mean - self.mean) ** 2) for n, var, mean in moments)
        self._var = sum(spreads, zero)
        self.scale = torch.rsqrt(self._var + self._module.eps)
        self.means = self.sums = (zero, zero)  # Of the gradient, and of it times the output.
        self.settled = bool(self._var.isfinite().all())
        return self.settled

    def adopt_sums(self) -> None:
        """After a backward pass: use what it summed in the next."""
        first, second = (each / max(self._count, 1) for each in self.sums)
        self.means, self.sums = (first, second), (torch.zeros(()), torch.zeros(()))

    def update_running_statistics(self) -> None:
        """As the module would have, once."""
        module = self._module
        if module.track_running_stats and self._count > 1:
            module.num_batches_tracked += 1
            weight = module.momentum
            weight = 1 / int(module.num_batches_tracked) if weight is None else weight
            module.running_mean.lerp_(self.mean, weight)
            module.running_var.lerp_(self._var * (self._count / (self._count - 1)), weight)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, norm: Norm) -> Tensor:
        y = (x - norm.mean).mul_(norm.scale)
        ctx.norm = norm
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        norm, (y,) = ctx.norm, ctx.saved_tensors
        first, second = (each.flatten(0, -2).sum(0) for each in (grad, grad * y))
        norm.sums = norm.sums[0] + first, norm.sums[1] + second
        return (grad - norm.means[0] - y * norm.means[1]) * norm.scale, torch.zeros(()), None


class Mask:
    """Dropout by the mask that the module draws for the parts' inputs, end to end."""

    def __init__(self, module: nn.Module) -> None:
        self.settled = False
        self._module = module
        self._lengths: dict[int, int] = {}

    def __call__(self, x: Tensor, part: int) -> Tensor:
        if not self.settled:
            self._lengths[part], self._like = x.numel(), x.new_empty(0)
            return torch.full_like(x, torch.nan)
        mask: Tensor = self._kept[part].view(x.shape).to(x.dtype).mul_(self._scale)
        return x * mask

    def settle(self) -> bool:
        """After the first pass, which told the sizes."""
        ends = list(itertools.accumulate(self._lengths.values()))
        kept = torch.empty(ends[-1], dtype=torch.bool, device=self._like.device)
        # Only there are the numbers the same when they are drawn a piece at a time.
        in_pieces = isinstance(self._module, Dropout) and kept.is_cpu
        self._scale = 0.0
        for piece in torch.split(kept, PIECE) if in_pieces else [kept]:
            drawn = type(self._module).forward(self._module, self._like.new_ones(len(piece)))
            torch.gt(drawn, 0, out=piece)
            self._scale = max(self._scale, float(drawn.max()) if len(piece) else 0)
        self._kept = dict(zip(self._lengths, kept.tensor_split(ends[:-1]), strict=True))
        self.settled = True
        return True
