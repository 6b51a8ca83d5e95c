"""Micro-batches: a batch's exact gradient, with the activations of only a part of it in memory.

Adding up the parts' gradients is right only if rows never meet. They do, in three places:

- The loss, as with in-batch negatives. It is taken once, on the joined outputs of all parts.
- Batch norm. Passes over the parts find the whole batch's statistics, a layer of norms at a time,
  and as many passes find the sums that those statistics pass backward.
- Dropout's random numbers. Each mask is drawn for the whole batch, and kept at a byte an element.

Until a norm or a dropout is settled it returns NaN. So a norm whose inputs are finite depends only
on settled ones, and no description of the network is needed.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from longtail.models.layers import Dropout
from longtail.torch_internals import pytree
from longtail.training.step.device import RandomState

PIECE = 1 << 18  # Of a mask. A multiple of the four elements that one random word decides.
_NORMS, _DROPOUTS = nn.modules.batchnorm._BatchNorm, (Dropout, nn.Dropout)


class Norm:
    """A stand-in for batch norm, which uses the statistics of all parts."""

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
        """Combines the last pass's statistics. Returns False if its inputs were not yet known."""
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
        """Turns the last backward pass's sums into the means that the next one uses."""
        first, second = (each / max(self._count, 1) for each in self.sums)
        self.means, self.sums = (first, second), (torch.zeros(()), torch.zeros(()))

    def update_running_statistics(self) -> None:
        """Updates the module's running statistics once, as a whole batch would have."""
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
    """A stand-in for dropout, with the mask that the module draws for all parts end to end."""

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
        """Draws the mask, once the first pass has told the parts' sizes."""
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


def backward_in_parts(
    net: nn.Module,
    run: Callable[[Any], Any],
    inputs: Any,
    loss_of: Callable[[Any], Tensor],
    *,
    parts: int,
    random: RandomState,
) -> Tensor:
    """Runs `loss = loss_of(run(inputs)); loss.backward()` in micro-batches. Returns the loss.

    Args:
        net: the module that `run` calls.
        inputs: tensors in any nest of tuples, each with a first axis of B; so are `run`'s outputs.
        random: the generators that `run` may draw from.
    """
    replay = _Replay(net, run, inputs, parts, random)
    with replay.intercepting():
        outputs = pytree.tree_map_only(Tensor, _as_leaf, replay.settle())
        loss = loss_of(outputs)
        torch.autograd.backward(loss)
        if loss.isfinite():
            after = random.state_dict()
            replay.backward([leaf.grad for leaf in _tensors(outputs)])
            random.load_state_dict(after)
    return loss


class _Replay:
    def __init__(
        self,
        net: nn.Module,
        run: Callable[[Any], Any],
        inputs: Any,
        parts: int,
        random: RandomState,
    ) -> None:
        self._net, self._run, self._inputs, self._random = net, run, inputs, random
        rows = len(_tensors(inputs)[0])
        parts = min(parts, rows)
        self._parts = [slice(rows * n // parts, rows * (n + 1) // parts) for n in range(parts)]
        self._draws: dict[int, Any] = {}  # By part, the generators' state as it first began.
        self._sites: dict[tuple[nn.Module, int], Norm | Mask] = {}  # In the order of the calls.
        self._calls: Counter[nn.Module] = Counter()
        self._anchor = torch.zeros((), requires_grad=True)  # Every norm depends on it.
        self._depth = 0

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        modules = [m for m in self._net.modules() if m.training and meets_other_rows(m)]
        for module in modules:
            vars(module)["forward"] = functools.partial(self._call, module)
        try:
            yield
        finally:
            for module in modules:
                del vars(module)["forward"]

    @torch.no_grad()
    def settle(self) -> Any:
        """Run forward until all sites are known. Returns the whole batch's outputs."""
        after = None
        while True:
            outputs = [
                self._forward(part, self._inputs_of(part)) for part in range(len(self._parts))
            ]
            unsettled = [site for site in self._sites.values() if not site.settled]
            settled = [site for site in unsettled if site.settle()]
            after = after or self._random.state_dict()
            self._depth += any(isinstance(site, Norm) for site in settled)
            if not settled:  # If some are left, the network has diverged, and the loss will tell.
                self._random.load_state_dict(after)
                return pytree.tree_map(_joined, *outputs)

    def backward(self, grads: list[Tensor | None]) -> None:
        """Take the outputs' gradients back to the parameters, and on through the inputs."""
        norms = [site for site in self._sites.values() if isinstance(site, Norm)]
        for _ in range(self._depth):
            for part in range(len(self._parts)):
                self._backward(part, self._inputs_of(part), grads, only=[self._anchor])
            for norm in norms:
                norm.adopt_sums()
        wanted = [tensor for tensor in _tensors(self._inputs) if tensor.requires_grad]
        totals = [torch.zeros_like(tensor) for tensor in wanted]
        for part, rows in enumerate(self._parts):
            inputs = self._inputs_of(part, tracked=True)
            self._backward(part, inputs, grads)
            leaves = (tensor for tensor in _tensors(inputs) if tensor.requires_grad)
            for total, leaf in zip(totals, leaves, strict=True):
                total[rows] = 0 if leaf.grad is None else leaf.grad
        torch.autograd.backward(wanted, totals)
        for norm in norms:
            norm.update_running_statistics()

    def _inputs_of(self, part: int, *, tracked: bool = False) -> Any:
        def cut(tensor: Tensor) -> Tensor:
            piece = tensor.detach()[self._parts[part]]
            return piece.requires_grad_(tracked and tensor.requires_grad)

        return pytree.tree_map_only(Tensor, cut, self._inputs)

    def _forward(self, part: int, inputs: Any) -> Any:
        self._random.load_state_dict(self._draws.setdefault(part, self._random.state_dict()))
        self._part = part
        self._calls.clear()
        return self._run(inputs)

    def _backward(
        self, part: int, inputs: Any, grads: list[Tensor | None], only: list[Tensor] | None = None
    ) -> None:
        pairs = [
            (output, grad[self._parts[part]])
            for output, grad in zip(_tensors(self._forward(part, inputs)), grads, strict=True)
            if output.requires_grad and grad is not None
        ]
        if pairs:
            outputs, given = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, given, inputs=only)

    def _call(self, module: nn.Module, x: Tensor) -> Tensor:
        self._calls[module] += 1
        key = module, self._calls[module]
        if key not in self._sites:
            is_norm = isinstance(module, _NORMS)
            self._sites[key] = Norm(module, self._anchor) if is_norm else Mask(module)
        return self._sites[key](x, self._part)


def meets_other_rows(module: nn.Module) -> bool:
    """Whether a module is a batch norm or an active dropout, for which a replay must stand in."""
    return isinstance(module, _NORMS) or (isinstance(module, _DROPOUTS) and module.p > 0)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _joined(*pieces: Any) -> Any:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else pieces[0]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_(tensor.is_floating_point())
