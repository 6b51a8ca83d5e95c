"""`where(mask, x, zeros_like(x))` and its kin: the constant stays a number and is never stored."""

from typing import Any

import torch
from torch.fx import Graph

from longtail.graph.nodes import add_call, aten, calls, is_plain, replace, shape_of, value

_ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
_ONES = aten.ones.default, aten.ones_like.default, aten.new_ones.default
_FILLED = aten.full.default, aten.full_like.default, aten.new_full.default


def rewrite(graph: Graph) -> int:
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        mask, a, b = node.args
        if (number := _constant(b)) is not None:
            target, arguments, kept, dropped = aten.where.ScalarOther, (mask, a, number), a, b
        elif (number := _constant(a)) is not None:
            target, arguments, kept, dropped = aten.where.ScalarSelf, (mask, number, b), b, a
        else:
            continue
        shapes = shape_of(value(mask)), shape_of(value(kept))
        floats = all(is_plain(value(x), torch.float32) for x in (a, b))
        if floats and shape_of(value(node)) in shapes:
            replace(node, add_call(node, target, arguments, value(node)), dropped)
            count += 1
    return count


def _constant(node: Any) -> float | None:
    if calls(node, *_ZEROS, *_ONES):
        return float(node.target in _ONES)
    if calls(node, *_FILLED, aten.scalar_tensor.default) and isinstance(node.args[-1], int | float):
        return float(node.args[-1])
    return None
