"""The factorisation machine's term, `e.sum(1).square() - e.square().sum(1)`, in one pass."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from longtail._core import dense
from longtail.graph.fusions._calls import (
    along,
    call_before,
    is_float,
    name_of,
    named,
    substitute,
    undisturbed,
)
from longtail.graph.kernels import core_operator
from longtail.torch_internals import to_dlpack


def _forward(e: Tensor, *, out: Tensor) -> Tensor:
    dense.fm(to_dlpack(e.contiguous()), to_dlpack(out), torch.get_num_threads())
    return out


def _backward(e: Tensor, grad: Tensor, *, out: Tensor) -> Tensor:
    threads = torch.get_num_threads()
    dense.fm_backward(to_dlpack(e.contiguous()), to_dlpack(grad), to_dlpack(out), threads)
    return out


_TERM = core_operator(
    "fm(Tensor e) -> Tensor", lambda e: e.new_empty(e.shape[0], e.shape[2]), _forward
)
_BACKWARD = core_operator(
    "fm_backward(Tensor e, Tensor grad) -> Tensor", lambda e, _: e.new_empty(e.shape), _backward
)
torch.library.register_autograd(
    _TERM,
    lambda ctx, grad: _BACKWARD(*ctx.saved_tensors, grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def rewrite(graph: Graph) -> int:
    count = 0
    for difference in named(graph, "sub"):
        if len(difference.args) != 2 or difference.kwargs or not is_float(difference, 2):
            continue
        squared_sum: Any = difference.args[0]
        summed: Any = difference.args[1]
        total = _squared(squared_sum)
        if not (along(total, "sum", 1, 3) and along(summed, "sum", 1, 3)):
            continue
        e, squares = total.args[0], summed.args[0]
        if not is_float(e, 3) or _squared(squares) is not e:
            continue
        if undisturbed(min(total, squares), difference):
            term = call_before(difference, _TERM, e)
            substitute(difference, term, squared_sum, total, summed, squares)
            count += 1
    return count


def _squared(node: Any) -> Any:
    """What this is the square of, or None."""
    name = name_of(node)
    if not name or node.kwargs or not node.args:
        return None
    x, *rest = node.args
    return x if (name, rest) in (("square", []), ("pow", [2]), ("mul", [x])) else None
