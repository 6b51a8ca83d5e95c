"""Elementwise operations on one shape, and the sums over their rows or columns, in one pass.

A group stays open, and takes in more operations, until something outside it needs a result.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from longtail.graph.fusions._chain import Keep, fuse
from longtail.graph.fusions._formulas import ARITHMETIC, LOGIC
from longtail.graph.nodes import (
    argument,
    aten,
    calls,
    expression,
    has_contiguous_rows,
    is_contiguous,
    is_plain,
    shape_of,
    value,
)
from longtail.torch_internals import HigherOrderOperator, OpOverload

_MOST_MEMBERS = 32  # A longer chain's tiles would not fit the L1 cache.


def _prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(x > 0, grad, grad * slope), torch.where(x > 0, 0.0, grad * x)


DECOMPOSITIONS = {aten._prelu_kernel_backward.default: _prelu_backward}


@dataclass(eq=False)
class _Group:
    like: Tensor  # Has the shape that the group works over.
    members: dict[Node, tuple[Any, Any]] = field(default_factory=dict)

    def feeds(self, node: Node) -> bool:
        return any(x in self.members for x in node.all_input_nodes)

    def admits(self, node: Node, like: Tensor) -> bool:
        """Whether the node can join. It cannot use a sum, which is whole only after the pass."""
        read = [self.members[x][1] for x in node.all_input_nodes if x in self.members]
        fits = shape_of(like) == shape_of(self.like) and len(self.members) < _MOST_MEMBERS
        return fits and all(keep == Keep.ALL for keep in read)

    def shares_input(self, node: Node) -> bool:
        full = (x for x in node.all_input_nodes if _has_shape(x, self.like))
        return any(user in self.members for x in full for user in x.users)


def rewrite(graph: Graph) -> int:
    _put_off_views_of_sums(graph)
    groups: list[_Group] = []
    count = 0
    for node in list(graph.nodes):
        if node._erased:
            continue
        found = _formula(node)
        like = value(node if found and found[1] == Keep.ALL else node.args[0]) if found else None
        for group in list(groups):
            if _writes(node) or (group.feeds(node) and not (found and group.admits(node, like))):  # type: ignore[arg-type]
                _close(group, node)
                groups.remove(group)
                count += 1
        if like is not None and not node._erased:
            near = [g for g in groups if g.admits(node, like)]
            near = [g for g in near if g.feeds(node) or g.shares_input(node)]
            joined = _Group(like, {x: how for g in near for x, how in g.members.items()})
            joined.members[node] = _formula(node)  # type: ignore[assignment]
            groups = [*(g for g in groups if g not in near), joined]
    return count


def _put_off_views_of_sums(graph: Graph) -> None:
    """Move each view of a sum down to its first use, so that it closes no group early."""
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        if calls(node.args[0], aten.sum.dim_IntList) and node.users:
            min(node.users).prepend(node)


def _close(group: _Group, before: Node) -> None:
    """Fuse a group, together with any later sums of its results, such as a bias's gradient."""
    for node, (_, keep) in list(group.members.items()):
        for user in node.users if keep == Keep.ALL else ():
            if user is not before and user not in group.members and (found := _sum(user)):
                group.members[user] = found
    # Closing other groups has replaced some arguments, so the formulas are written anew.
    members: Any = {node: _formula(node) for node in sorted(group.members)}
    fuse(members, shape_of(group.like), before)


def _formula(node: Node) -> tuple[Any, Any] | None:
    """What the node computes and what it keeps of that, or None if a chain cannot do it."""
    if calls(node, aten.sum.dim_IntList):
        return _sum(node)
    result = value(node)
    if node.op != "call_function" or not is_plain(result, torch.float32, torch.bool):
        return None
    formula = LOGIC.get(node.target)
    if result.dtype == torch.float32:
        formula = formula or ARITHMETIC.get(node.target)
    if not formula or result.ndim > 3 or not is_contiguous(result):
        return None
    if not all(map(_is_operand, map(value, node.all_input_nodes))):
        return None
    if not all(isinstance(x, Node | int | float) for x in node.args):
        return None
    term = formula(*node.args, **node.kwargs)
    return None if term is None else (term, Keep.ALL)


def _sum(node: Node) -> tuple[Any, Any] | None:
    if not calls(node, aten.sum.dim_IntList) or not is_plain(value(node), torch.float32):
        return None
    x = value(node.args[0])
    if not is_plain(x, torch.float32) or x.ndim < 2 or not _is_operand(x):
        return None
    dims = sorted(dim % x.ndim for dim in argument(node, 1, "dim") or ())
    keep = {(x.ndim - 1,): Keep.ROW_SUMS, tuple(range(x.ndim - 1)): Keep.COLUMN_SUMS}.get(
        tuple(dims)
    )
    return None if keep is None or not is_contiguous(value(node)) else (node.args[0], keep)


def _is_operand(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return isinstance(x, torch.SymInt | torch.SymFloat | int | float)
    if not is_plain(x, torch.float32, torch.bool, torch.int16) or x.ndim > 3:
        return False
    return x.ndim < 2 or has_contiguous_rows(x) or expression(x.stride(-1)) == 0


def _has_shape(node: Node, like: Tensor) -> bool:
    x = value(node)
    return isinstance(x, Tensor) and shape_of(x) == shape_of(like)


def _writes(node: Node) -> bool:
    """Whether the node may change a tensor, so that no operation can be moved past it."""
    if isinstance(node.target, OpOverload):
        return bool(node.target._schema.is_mutable)
    return node.op == "output" or isinstance(node.target, HigherOrderOperator)
