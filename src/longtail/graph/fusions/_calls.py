"""Matching in TorchDynamo's graphs, where one operation has many spellings and may be in place."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from longtail.graph.nodes import argument, is_plain, replace
from longtail.torch_internals import FUNCTIONAL_MODULE

_OURS = "longtail_fused"  # Marks the nodes that fusions add, none of which writes.
_WRITING_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod"}
_WRITING_OPERATORS |= {"imatmul", "iand", "ior", "ixor", "setattr"}


def example(node: Any) -> Any:
    """The fake tensor that it gave when traced."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_float(node: Any, ndim: int) -> bool:
    return is_plain(example(node), torch.float32) and example(node).ndim == ndim


def name_of(node: Any) -> str:
    """The same for a method, a function of torch and an operator; empty for anything else."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    home = getattr(node.target, "__module__", None) or ""
    known = home in ("torch", "_operator", "builtins", "torch.functional", FUNCTIONAL_MODULE)
    known = node.op == "call_function" and (known or home == "torch.nn.functional")
    return getattr(node.target, "__name__", "") if known else ""


def named(graph: Graph, *names: str) -> Iterator[Node]:
    """Skips those that are erased meanwhile."""
    return (node for node in list(graph.nodes) if not node._erased and name_of(node) in names)


def along(node: Any, name: str, dim: int, ndim: int) -> bool:
    """Whether this is `name(x, dim)` and no more, where `dim` counts among `ndim` axes."""
    if name_of(node) != name or len(node.args) + len(node.kwargs) != 2 or not node.args:
        return False
    return argument(node, 1, "dim") in (dim, dim - ndim)


def undisturbed(first: Node, last: Node) -> bool:
    """Whether nothing between the two can change what `first` read, or the mode it ran in."""
    node, fresh = first, {first} if name_of(first) == "linear" else set()
    while (node := node.next) is not last:
        name = name_of(node)
        if node.op in ("placeholder", "get_attr") or node.meta.get(_OURS):
            continue
        if not name or name.startswith("_") or "out" in node.kwargs:
            return False
        in_place = name.endswith("_") or name in _WRITING_OPERATORS or node.kwargs.get("inplace")
        in_place = in_place or (name != "sum" and len(node.args) > 1 and node.args[-1] is True)
        if name in ("linear", "batch_norm") or (name in ("to", "mul") and _is_new(node)):
            fresh.add(node)
        elif in_place and node.args[0] not in fresh and not _is_counter(node.args[0]):
            return False
    return True


def _is_new(node: Node) -> bool:
    return name_of(node) == "mul" or bool(example(node).dtype != example(node.args[0]).dtype)


def _is_counter(node: Any) -> bool:
    return is_plain(example(node), torch.int64) and example(node).ndim == 0


def call_before(node: Node, target: Callable[..., Any], *args: Any) -> Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    new.meta[_OURS] = True
    return new


def substitute(old: Node, new: Node, *spent: Node) -> None:
    """Use `new` for `old`, and erase `old` and whichever of `spent` nothing else uses."""
    new.meta |= old.meta
    replace(old, new, *spent)
