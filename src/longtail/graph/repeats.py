"""A lookup's result as the vectors of its distinct bags, and the layers that work on those alone.

Most of a batch's ids are repeats. Multiplying each once is exact, and so is a gradient that is
summed by bag. The usual (B, F, D) tensor is laid out only if something else reads it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from longtail._core import repeats as core
from longtail._core.lookup import DistinctBags
from longtail.graph.layers import applied, by_rows, capsule
from longtail.graph.lazy import Lazy, Part
from longtail.torch_internals import to_dlpack

_MOST_DISTINCT = 0.6  # The share of a batch's vectors up to which multiplying each once is faster.


class Repeats(Lazy):
    """Stands for a (B, F, D) tensor."""

    bags: DistinctBags
    vectors: Tensor

    @staticmethod
    def of(bags: DistinctBags, vectors: Tensor) -> "Repeats":
        """Wraps the (bags, D) vectors of these bags."""
        lazy = torch.empty(0).as_subclass(Repeats)
        lazy.bags, lazy.vectors = bags, vectors
        lazy.make = lambda: applied(_Expand, vectors, bags, None).view(bags.rows, bags.fields, -1)
        return lazy

    def part(self, rows: slice) -> Part:
        bags, places = self.bags.part(rows.start, rows.stop)
        return Part(self.vectors, torch.from_numpy(places), functools.partial(Repeats.of, bags))

    def sum(self, *axes: Any, **options: Any) -> Tensor:
        if axes != (1,) or options:
            return self.made.sum(*axes, **options)
        return applied(_Sum, self.vectors, self.bags)

    def fm(self) -> Tensor:
        """As `layers.fm`."""
        return applied(_FM, self.vectors, self.bags)

    def beside(self, others: Tensor) -> "Flat":
        """Joins the flat vectors and then (B, N) `others`."""
        lazy = torch.empty(0).as_subclass(Flat)
        lazy.repeats, lazy.others = self, others
        lazy.make = lambda: applied(_Expand, self.vectors, self.bags, others)
        return lazy


class Flat(Lazy):
    """Stands for a (B, F * D + N) tensor."""

    repeats: Repeats
    others: Tensor

    def linear(self, layer: nn.Linear) -> Tensor | None:
        """Applies the layer, or returns None where an ordinary product is better."""
        bags = self.repeats.bags
        # Scoring always goes one way, so that a row's score does not depend on its batch.
        few_repeat = layer.training and bags.size > _MOST_DISTINCT * bags.rows * bags.fields
        if few_repeat or self.others.requires_grad:
            return None
        return applied(
            _Linear, self.repeats.vectors, by_rows(self.others), layer.weight, layer.bias, bags
        )


def _expand_backward(ctx: Any, grad: Tensor, summed: bool) -> Tensor:
    out = torch.empty(ctx.bags.size, ctx.dim)
    given = to_dlpack(by_rows(grad))
    core.expand_backward(ctx.bags, given, summed, to_dlpack(out), torch.get_num_threads())
    return out


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: DistinctBags, others: Tensor | None) -> Tensor:
        ctx.bags, ctx.dim = bags, vectors.shape[1]
        width = bags.fields * ctx.dim
        out = torch.empty(bags.rows, width + (0 if others is None else others.shape[1]))
        own = to_dlpack(out[:, :width])
        core.expand(bags, to_dlpack(vectors), False, own, torch.get_num_threads())
        if others is not None:
            out[:, width:] = others
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        width = ctx.bags.fields * ctx.dim
        rest = grad[:, width:] if ctx.needs_input_grad[2] else None
        return _expand_backward(ctx, grad[:, :width], False), None, rest


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: DistinctBags) -> Tensor:
        ctx.bags, ctx.dim = bags, vectors.shape[1]
        out = torch.empty(bags.rows, ctx.dim)
        core.expand(bags, to_dlpack(vectors), True, to_dlpack(out), torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _expand_backward(ctx, grad, True), None


class _FM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: DistinctBags) -> Tensor:
        sums, out = (torch.empty(bags.rows, vectors.shape[1]) for _ in range(2))
        core.fm(bags, to_dlpack(vectors), to_dlpack(sums), to_dlpack(out), torch.get_num_threads())
        ctx.save_for_backward(vectors, sums)
        ctx.bags = bags
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved_tensors
        out = torch.empty_like(saved[0])
        vectors, sums, given, to = map(to_dlpack, (*saved, grad.contiguous(), out))
        core.fm_backward(ctx.bags, vectors, sums, given, to, torch.get_num_threads())
        return out, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        *tensors, bias, ctx.bags = given
        ctx.save_for_backward(*tensors)
        out = torch.empty(ctx.bags.rows, tensors[2].shape[0])
        vectors, others, weight, to = map(to_dlpack, (*tensors, out))
        core.linear(ctx.bags, vectors, others, weight, capsule(bias), to, torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, threads = ctx.saved_tensors, torch.get_num_threads()
        grads = torch.empty_like(saved[0]), torch.empty_like(saved[2])
        vectors, others, weight, given, *to = map(to_dlpack, (*saved, by_rows(grad), *grads))
        core.linear_backward(ctx.bags, vectors, others, weight, given, to[0], to[1], threads)
        return grads[0], None, grads[1], grad.sum(0) if ctx.needs_input_grad[3] else None, None
