"""Micro-batches: a batch's exact gradient, with the activations of only a part of it in memory.

Adding up the parts' gradients is right only if rows never meet. They do, in three places:

- The loss, as with in-batch negatives. It is taken once, on the joined outputs of all parts.
- Batch norm. Passes over the parts find the whole batch's statistics, a layer of norms at a time,
  and as many passes find the sums that those statistics pass backward.
- Dropout's random numbers. Each mask is drawn for the whole batch, and kept at a byte an element.

Until a norm or a dropout is settled it returns NaN. So a norm whose inputs are finite depends only
on settled ones, and no description of the network is needed. Linear layers pass NaN on for free,
and a pass for sums goes back only as far as the norms that want them.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from longtail.graph import layers
from longtail.graph.lazy import Lazy, Part, made
from longtail.models.fused import FusedNorm
from longtail.torch_internals import pytree
from longtail.training.step.device import RandomState
from longtail.training.step.stand_ins import (
    NORMS,
    Mask,
    Norm,
    is_unknown,
    meets_other_rows,
    unknown,
)

_Layer = Callable[[Tensor], Tensor]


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
        self._net, self._run, self._random = net, run, random
        tensors, self._nest = pytree.tree_flatten(inputs)
        rows = next(len(one) for one in tensors if not isinstance(one, Lazy))
        parts = min(parts, rows)
        self._rows = [slice(rows * n // parts, rows * (n + 1) // parts) for n in range(parts)]
        self._inputs = [
            [one.part(own) if isinstance(one, Lazy) else Part(one, own) for one in tensors]
            for own in self._rows
        ]
        self._draws: dict[int, Any] = {}  # By part, the generators' state as it first began.
        self._sites: dict[tuple[nn.Module, int], Any] = {}  # In the order of the calls.
        self._calls: Counter[nn.Module] = Counter()
        self._levels: list[list[Norm]] = []  # The norms that each pass settled.

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        meeting = filter(meets_other_rows, self._net.modules())
        stand_ins: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(meeting, self._stand_in)
        for module in self._net.modules() if stand_ins else ():
            if isinstance(module, FusedNorm):
                stand_ins[module] = self._fused
            elif type(module).forward is nn.Linear.forward:
                stand_ins[module] = self._linear
        own = {m: vars(m)["forward"] for m in stand_ins if "forward" in vars(m)}
        for module, call in stand_ins.items():
            vars(module)["forward"] = functools.partial(call, module, module.forward)
        try:
            yield
        finally:
            for module in stand_ins:
                del vars(module)["forward"]
            for module, forward in own.items():
                vars(module)["forward"] = forward

    @torch.no_grad()
    def settle(self) -> Any:
        """Run forward until all sites are known. Returns the whole batch's outputs."""
        after = None
        while True:
            outputs = [self._forward(part) for part in range(len(self._rows))]
            unsettled = [site for site in self._sites.values() if not site.settled]
            settled = [site for site in unsettled if site.settle()]
            after = after or self._random.state_dict()
            if norms := [site for site in settled if isinstance(site, Norm)]:
                self._levels.append(norms)
            if not settled:  # If some are left, the network has diverged, and the loss will tell.
                self._random.load_state_dict(after)
                return pytree.tree_map(_joined, *outputs)

    def backward(self, grads: list[Tensor | None]) -> None:
        """Take the outputs' gradients back to the parameters, and on through the inputs."""
        with _frozen(self._net):
            for norms in reversed(self._levels):
                for norm in norms:
                    norm.ask_for_sums()
                for part in range(len(self._rows)):
                    self._backward(part, self._forward(part), grads)
                for norm in norms:
                    norm.adopt_sums()
        sources = [one.source for one in self._inputs[0]]
        totals = {i: torch.zeros_like(one) for i, one in enumerate(sources) if one.requires_grad}
        for part, inputs in enumerate(self._inputs):
            leaves = self._cut(part)
            for i in totals:
                leaves[i].requires_grad_()
            self._backward(part, self._forward(part, leaves), grads)
            for i, total in totals.items():
                if (grad := leaves[i].grad) is not None:
                    total[inputs[i].place] += grad
        torch.autograd.backward([sources[i] for i in totals], list(totals.values()))
        for site in self._sites.values():
            if isinstance(site, Norm):
                site.update_running_statistics()

    def _cut(self, part: int) -> list[Tensor]:
        return [one.source.detach()[one.place] for one in self._inputs[part]]

    def _forward(self, part: int, cut: list[Tensor] | None = None) -> Any:
        self._random.load_state_dict(self._draws.setdefault(part, self._random.state_dict()))
        self._part, self._all_known = part, True
        self._calls.clear()
        pairs = zip(self._inputs[part], cut or self._cut(part), strict=True)
        return self._run(pytree.tree_unflatten([one.wrap(x) for one, x in pairs], self._nest))

    def _backward(self, part: int, outputs: Any, grads: list[Tensor | None]) -> None:
        pairs = [
            (output, grad[self._rows[part]])
            for output, grad in zip(_tensors(outputs), grads, strict=True)
            if output.requires_grad and grad is not None
        ]
        if pairs:
            reached, given = zip(*pairs, strict=True)
            torch.autograd.backward(reached, given)

    def _site(self, module: nn.Module) -> Any:
        self._calls[module] += 1
        key = module, self._calls[module]
        if key not in self._sites:
            self._sites[key] = Norm(module) if isinstance(module, NORMS) else Mask(module)
        self._all_known &= self._sites[key].settled
        return self._sites[key]

    def _stand_in(self, module: nn.Module, forward: _Layer, x: Tensor) -> Tensor:
        site: Norm | Mask | None = self._site(module) if module.training else None
        return site(made(x), self._part) if site else forward(x)

    def _fused(self, module: FusedNorm, _: _Layer, x: Tensor) -> Tensor:
        x, dropout = made(x), module.dropout
        if x.ndim != 2 or not module.norm.training:
            out: Tensor = module.plain(x)
            return out
        norm: Norm = self._site(module.norm)
        mask = self._site(dropout) if dropout and dropout.p else None
        if norm.settled:
            return module.given(
                x, mask.for_core(self._part) if mask else layers.KEEP_ALL, norm.whole
            )
        if mask and not mask.settled:
            mask(x, self._part)
        return norm(x, self._part)

    def _linear(self, _: nn.Module, forward: _Layer, x: Tensor) -> Tensor:
        if self._all_known or isinstance(x, Lazy) or x.ndim < 2 or not is_unknown(x):
            return forward(x)
        none = forward(x[:0])  # Its type may be autocast's.
        return unknown(none, len(x), *none.shape[1:])


@contextlib.contextmanager
def _frozen(net: nn.Module) -> Iterator[None]:
    trained = [one for one in net.parameters() if one.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_()


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _joined(*pieces: Any) -> Any:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else pieces[0]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_(tensor.is_floating_point())
