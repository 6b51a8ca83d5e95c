"""DIN's activation unit and its pooling, as one of the core's kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from longtail._core import dense
from longtail.graph.layers import applied
from longtail.torch_internals import to_dlpack


def attend(events: Tensor, lengths: Tensor, targets: Tensor, unit: Any, softmax: bool) -> Tensor:
    """Sums each row's events, weighted by what `unit` makes of (e, q, e - q, e * q). Gives (B, E).

    Args:
        events: (N, E), those of all the rows end to end.
        lengths: (B,) int64.
        targets: (B, E), each row's q.
        unit: a linear layer, a PReLU, and a linear layer with one output.
        softmax: whether a row's weights are normalised.
    """
    first, activation, last = unit
    offset = last.weight.new_zeros(1) if last.bias is None else last.bias
    offset = nn.functional.pad(offset, (0, first.out_features - 1))
    vectors = torch.stack([first.bias, activation.weight, last.weight.squeeze(0), offset])
    given = events.contiguous(), targets.contiguous(), first.weight, vectors
    return applied(_Attend, *given, lengths, softmax)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        events, targets, weight, vectors, lengths, ctx.softmax = given
        sums, weights = torch.empty(len(events), len(weight)), torch.empty(len(events))
        ctx.save_for_backward(
            *(saved := (events, targets, weight, vectors, sums, weights, lengths))
        )
        out, threads = torch.empty(targets.shape), torch.get_num_threads()
        arguments: Any = *map(to_dlpack, saved), ctx.softmax, to_dlpack(out), threads
        dense.attend(*arguments)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        events, targets, weight, vectors, *_ = saved = ctx.saved_tensors
        sizes, threads = [weight.numel(), vectors.numel()], torch.get_num_threads()
        outs = torch.empty(events.shape), torch.empty(targets.shape), torch.empty(sum(sizes))
        grads = map(to_dlpack, (grad.contiguous(), *outs))
        arguments: Any = *map(to_dlpack, saved), ctx.softmax, *grads, threads
        dense.attend_backward(*arguments)
        of_weight, of_vectors = outs[2].split_with_sizes(sizes)
        return *outs[:2], of_weight.view_as(weight), of_vectors.view_as(vectors), None, None
