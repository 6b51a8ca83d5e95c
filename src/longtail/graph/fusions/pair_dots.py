"""DLRM's interaction: chosen dot products among each sample's vectors, without the full square.

It matches `z = v @ v.transpose(1, 2)`, then `z.flatten(1).index_select(1, places)`,
`z.flatten(1)[:, places]` or `z[:, rows, columns]`.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from longtail._core import dense
from longtail.graph.fusions._calls import (
    along,
    call_before,
    example,
    is_float,
    name_of,
    named,
    substitute,
    undisturbed,
)
from longtail.graph.kernels import core_operator
from longtail.graph.nodes import aten, calls, is_plain, only_user
from longtail.torch_internals import to_dlpack


def _forward(v: Tensor, places: Tensor, *, out: Tensor) -> Tensor:
    vectors, pairs = to_dlpack(v.contiguous()), to_dlpack(places.contiguous())
    dense.pair_dots(vectors, pairs, to_dlpack(out), torch.get_num_threads())
    return out


def _backward(v: Tensor, places: Tensor, grad: Tensor, *, out: Tensor) -> Tensor:
    vectors, pairs = to_dlpack(v.contiguous()), to_dlpack(places.contiguous())
    dense.pair_dots_backward(
        vectors, pairs, to_dlpack(grad), to_dlpack(out), torch.get_num_threads()
    )
    return out


_DOTS = core_operator(
    "pair_dots(Tensor v, Tensor places) -> Tensor",
    lambda v, places: v.new_empty(v.shape[0], places.shape[0]),
    _forward,
)
_BACKWARD = core_operator(
    "pair_dots_backward(Tensor v, Tensor places, Tensor grad) -> Tensor",
    lambda v, *_: v.new_empty(v.shape),
    _backward,
)
torch.library.register_autograd(
    _DOTS,
    lambda ctx, grad: (_BACKWARD(*ctx.saved_tensors, grad), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def rewrite(graph: Graph) -> int:
    count = 0
    for square in named(graph, "bmm", "matmul"):
        if len(square.args) != 2 or not is_float(square, 3) or (user := only_user(square)) is None:
            continue
        v, transposed = square.args
        if not is_float(v, 3) or not _transposes(transposed, v):
            continue
        flat = along(user, "flatten", 1, 3)
        pick = only_user(user) if flat else user
        indices = _indices(pick, user if flat else square)
        if pick is None or len(indices) != 2 - flat or not undisturbed(square, pick):
            continue
        size = call_before(pick, torch.Tensor.size, v, 1)
        places = indices[0]
        if name_of(pick) == "getitem":
            places = call_before(pick, _places, size, *indices)
        substitute(pick, call_before(pick, _DOTS, v, places), user, square, transposed, size)  # type: ignore[arg-type]
        count += 1
    return count


def _transposes(node: Any, v: Any) -> bool:
    if calls(node, aten.mT):  # How torch 2.14 spells `v.mT`.
        return node.args[0] is v
    if not name_of(node) or not node.args or node.args[0] is not v:
        return False
    rest = node.args[1:]
    if name_of(node) == "transpose":
        return all(isinstance(d, int) for d in rest) and {d % 3 for d in rest} == {1, 2}
    if name_of(node) == "permute":
        return rest in ((0, 2, 1), ((0, 2, 1),), ([0, 2, 1],))
    return name_of(node) == "getattr" and rest == ("mT",)


def _indices(pick: Node | None, source: Node) -> list[Any]:
    """Empty unless it keeps every sample and picks by vectors of integers."""
    if pick is None or not pick.args or pick.args[0] is not source or not is_float(pick, 2):
        return []
    indices: list[Any] = []
    if name_of(pick) == "index_select" and pick.args[1:2] in ((1,), (-1,)):
        indices = list(pick.args[2:])
    elif pick.target is operator.getitem and isinstance(key := pick.args[1], tuple):
        indices = list(key[1:]) if key[0] == slice(None) else []
    vectors = all(is_plain(example(x), torch.int64) and example(x).ndim == 1 for x in indices)
    return indices if vectors else []


def _places(size: int, *indices: Tensor) -> Tensor:
    """Indexing a square of places keeps its rules for negative and impossible indices."""
    places = torch.arange(size * size, device="cpu")
    return places.view(size, size)[indices] if len(indices) == 2 else places[indices]
