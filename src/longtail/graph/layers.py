"""Layers whose forward and backward are the core's kernels, for float32 on the CPU.

Unlike `lt.compile`, they need no capture, so they are fast from the first call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from longtail._core import current_isa, dense
from longtail.torch_internals import to_dlpack

# Where the core's product has been measured against torch's. Elsewhere torch multiplies.
PRODUCT_INSTRUCTION_SETS = ("avx2",)
_FEWEST_OUTPUTS = 8


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """As the layer itself, for (B, inputs)."""
    if current_isa() not in PRODUCT_INSTRUCTION_SETS or layer.out_features < _FEWEST_OUTPUTS:
        return nn.functional.linear(x, layer.weight, layer.bias)
    out: Tensor = _apply(_Linear, x, layer.weight, layer.bias)
    return out


class RepeatedVectors:
    """A lookup's (B, F, D) result, on which a linear layer multiplies each distinct vector once.

    Such a layer's gradient for equal vectors all goes to the first row that has them. That is right
    only for a table, which sums it by key.

    Attributes:
        vectors: the result, for any other use.
    """

    def __init__(self, vectors: Tensor, repeats: dense.Repeats) -> None:
        self._repeats, self._grads = repeats, list[Tensor]()
        self.vectors, self._link = _apply(_Junction, vectors.contiguous(), repeats, self._grads)

    def linear(self, others: Tensor, layer: nn.Linear) -> Tensor:
        """The layer on the flat vectors and then (B, N) `others`, which get no gradient."""
        x, shared = (self.vectors.detach().flatten(1), _rows(others)), (self._repeats, self._grads)
        out: Tensor = _apply(_RepeatedLinear, self._link, layer.weight, layer.bias, x, *shared)
        return out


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
    out: Tensor = _apply(_BatchNorm, x, *affine, layer, relu, draws, lowest_kept, gain)
    return out


def fm(e: Tensor) -> Tensor:
    """`e.sum(1).square() - e.square().sum(1)`, for (B, F, D)."""
    out: Tensor = _apply(_FM, e.contiguous())
    return out


def _apply(function: Any, *arguments: Any) -> Any:
    return function.apply(*arguments)


def _capsule(x: Tensor | None) -> Any:
    return None if x is None else to_dlpack(x)


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _product(a: Tensor, b: Tensor, turned: tuple[bool, bool], bias: Tensor | None = None) -> Tensor:
    out = torch.empty(a.shape[turned[0]], b.shape[not turned[1]])
    sides = to_dlpack(a), turned[0], to_dlpack(b), turned[1]
    dense.product(
        *sides, _capsule(bias), False, None, to_dlpack(out), None, torch.get_num_threads()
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


class _Junction(torch.autograd.Function):
    """Adds the gradients that layers leave in a list to that of the vectors' other uses.

    Its second result is empty. Layers take it as an input, so that their backward comes first.
    """

    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, repeats: dense.Repeats, grads: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.repeats, ctx.grads = vectors.shape, repeats, grads
        ctx.set_materialize_grads(False)
        return vectors.detach(), torch.empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor, None, None]:
        total = torch.zeros(ctx.shape) if grad is None else grad.contiguous()
        while ctx.grads:
            arrays = to_dlpack(ctx.grads.pop()), to_dlpack(total.flatten(1))
            ctx.repeats.add_to_first_rows(*arrays, torch.get_num_threads())
        return total, None, None


class _RepeatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        x, ctx.repeats, ctx.grads = rest
        ctx.save_for_backward(*x, weight)
        ctx.dim = x[0].shape[1] // ctx.repeats.fields
        out, arrays = torch.empty(len(x[0]), len(weight)), list(map(to_dlpack, (*x, weight)))
        ctx.repeats.forward(arrays, _capsule(bias), to_dlpack(out), torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = torch.empty(ctx.repeats.distinct, ctx.dim), torch.empty_like(saved[-1])
        arrays = map(to_dlpack, (_rows(grad), *grads))
        ctx.repeats.backward(list(map(to_dlpack, saved)), *arrays, torch.get_num_threads())
        ctx.grads.append(grads[0])
        bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return torch.empty(0), grads[1], bias, None, None, None


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        (layer, relu, draws, lowest_kept, gain), threads = rest, torch.get_num_threads()
        x, y, statistics = _rows(x), torch.empty(x.shape), torch.empty(2, x.shape[1]).unbind()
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
            to_dlpack(x), vectors, relu, gain, _capsule(draws), lowest_kept, to_dlpack(y), threads
        )
        ctx.save_for_backward(x, y, *statistics, weight, bias)
        ctx.relu, ctx.gain = relu, gain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *vectors = map(to_dlpack, ctx.saved_tensors)
        x_grad, others = torch.empty(grad.shape), torch.empty(2, grad.shape[1])
        given, *results = map(to_dlpack, (_rows(grad), x_grad, others))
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
