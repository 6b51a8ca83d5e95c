"""Batch normalisation of a matrix as its statistics, then elementwise operations.

`elementwise` joins those to the activation and the dropout that follow, and to their backward.
A vector is expanded before it is worked on, so that this work is part of the same pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from longtail._core import dense
from longtail.graph.kernels import core_operator
from longtail.graph.nodes import aten, is_contiguous, is_plain
from longtail.torch_internals import to_dlpack


def _statistics(x: Tensor, mean: Tensor, var: Tensor, momentum: float, eps: float, out: Any) -> Any:
    running = to_dlpack(mean.contiguous()), to_dlpack(var.contiguous())
    results = [*map(to_dlpack, out)]
    dense.batch_statistics(to_dlpack(x), *running, momentum, eps, results, torch.get_num_threads())
    return out


_STATISTICS = core_operator(
    "batch_statistics(Tensor x, Tensor running_mean, Tensor running_var, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda x, *_: tuple(x.new_empty(x.shape[1]) for _ in range(4)),
    _statistics,
)


def _suits(x: Tensor, *vectors: Tensor | None) -> bool:
    plain = all(one is None or is_plain(one, torch.float32) for one in (x, *vectors))
    return plain and x.ndim == 2 and is_contiguous(x)


def _normalised(x: Tensor, mean: Tensor, scale: Tensor, weight: Any, bias: Any) -> Tensor:
    y = (x - mean) * (scale if weight is None else scale.expand_as(x) * weight)
    return y if bias is None else y + bias


def _training(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *rest: Any) -> Any:
    training, momentum, eps = rest
    if not training or not _suits(x, weight, bias, mean, var):
        return NotImplemented
    centre, scale, *running = _STATISTICS(x, mean, var, momentum, eps)
    return _normalised(x, centre, scale, weight, bias), centre, scale, *running


def _evaluating(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *rest: Any) -> Any:
    if not _suits(x, weight, bias, mean, var):
        return NotImplemented
    scale = (var.expand_as(x) + rest[1]).rsqrt()
    return _normalised(x, mean, scale, weight, bias), x.new_empty(0), x.new_empty(0)


def _backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    _, _, mean, scale, training, _, wanted = rest
    if not training or not _suits(x, grad, weight, mean, scale):
        return NotImplemented
    bias_grad, weight_grad = grad.sum(0), (grad * ((x - mean) * scale)).sum(0)
    rows, scale = x.shape[0], scale.expand_as(x)
    slope = weight_grad.expand_as(x) * scale / rows
    centred = grad - bias_grad.expand_as(x) / rows - (x - mean) * slope
    grads = centred * (scale if weight is None else scale * weight), weight_grad, bias_grad
    return tuple(one if needed else None for one, needed in zip(grads, wanted, strict=True))


DECOMPOSITIONS = {
    aten._native_batch_norm_legit_functional.default: _training,
    aten._native_batch_norm_legit_no_training.default: _evaluating,
    aten.native_batch_norm_backward.default: _backward,
}


def rewrite(graph: Graph) -> int:
    """The decompositions have done the work, and this counts it."""
    return len(graph.find_nodes(op="call_function", target=_STATISTICS))
