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
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from longtail.models.layers import Dropout
from longtail.training.micro_layers import Mask, Norm
from longtail.training.state import RandomState

_NORMS, _DROPOUTS = nn.modules.batchnorm._BatchNorm, (Dropout, nn.Dropout)


def backward_in_parts(
    net: nn.Module,
    run: Callable[[Any], Any],
    inputs: Any,
    loss_of: Callable[[Any], Tensor],
    *,
    parts: int,
    random: RandomState,
) -> Tensor:
    """The same as `loss = loss_of(run(inputs)); loss.backward()`. Returns the loss.

    Args:
        net: the module that `run` calls.
        inputs: tensors in any nest of tuples, each with a first axis of B; so are `run`'s outputs.
        random: the generators that `run` may draw from.
    """
    replay = _Replay(net, run, inputs, parts, random)
    with replay.intercepting():
        outputs = tree_map_only(Tensor, _as_leaf, replay.settle())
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
                return tree_map(_joined, *outputs)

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

        return tree_map_only(Tensor, cut, self._inputs)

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
    """Whether a replay has to stand in for it in training."""
    return isinstance(module, _NORMS) or (isinstance(module, _DROPOUTS) and module.p > 0)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _joined(*pieces: Any) -> Any:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else pieces[0]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_(tensor.is_floating_point())
