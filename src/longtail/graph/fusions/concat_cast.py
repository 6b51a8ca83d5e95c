"""A concatenation and a change of type, in either order, as one copy of each part."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from longtail.graph.kernels import Kernel
from longtail.graph.nodes import (
    add_call,
    argument,
    aten,
    calls,
    is_plain,
    only_user,
    replace,
    value,
)


class _Concatenation(Kernel):
    __name__ = "concat_cast"

    def __call__(self, *args: Any, out: Tensor) -> Tensor:
        parts, dim = args
        places = out.split_with_sizes([part.shape[dim] for part in parts], dim)
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
        return out


def rewrite(graph: Graph) -> int:
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, last, joined = node.args[0], node, value(node)
        if not all(
            is_plain(value(x), joined.dtype) and value(x).ndim == joined.ndim for x in parts
        ):
            continue
        casts = [x for x in parts if _is_cast(x) and only_user(x) is node]
        if casts:  # Never both orders at once: the first cast may round.
            parts = [x.args[0] if x in casts else x for x in parts]
        elif (last := only_user(node)) is None or not _is_cast(last):
            continue
        arguments = parts, argument(node, 1, "dim", 0)
        replace(last, add_call(last, _Concatenation(), arguments, value(last)), node, *casts)
        count += 1
    return count


def _is_cast(node: Node) -> bool:
    return calls(node, aten._to_copy.default) and all(map(is_plain, map(value, (node, *node.args))))
