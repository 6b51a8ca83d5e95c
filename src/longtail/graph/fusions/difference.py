"""A linear layer on `cat([a, b, a - b, ...])`, as in DIN's attention, with the difference left out.

U a + V b + W (a - b) is (U + W) a + (V - W) b, and the weights are far smaller than the batch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from longtail.graph.fusions._calls import (
    along,
    call_before,
    example,
    is_float,
    name_of,
    named,
    undisturbed,
)
from longtail.graph.nodes import erase_unused, only_user, shape_of


def rewrite(graph: Graph) -> int:
    count = 0
    for joined in named(graph, "cat"):
        linear = only_user(joined)
        if linear is None or name_of(linear) != "linear" or linear.args[:1] != (joined,):
            continue
        ndim = example(joined).ndim
        if not along(joined, "cat", ndim - 1, ndim) or not is_float(linear, ndim):
            continue
        parts: Any = joined.args[0]
        if not isinstance(parts, list | tuple) or not all(is_float(x, ndim) for x in parts):
            continue
        found = next((x for x in parts if _is_difference(x, parts)), None)
        if found is None or len(linear.args) < 2 or not is_float(linear.args[1], 2):
            continue
        widths = [shape_of(example(x))[-1] for x in parts]
        if all(isinstance(width, int) for width in widths) and undisturbed(found, linear):
            places = [parts.index(x) for x in (*found.args, found)]
            linear.update_arg(1, call_before(linear, _folded, linear.args[1], widths, *places))
            joined.update_arg(0, [x for i, x in enumerate(parts) if i != places[2]])
            del joined.meta["example_value"]  # It is narrower now.
            erase_unused([found])
            count += 1
    return count


def _is_difference(node: Any, parts: Any) -> bool:
    if name_of(node) != "sub" or len(node.args) != 2 or node.kwargs or node.args[0] is node.args[1]:
        return False
    return all(x in parts and shape_of(example(x)) == shape_of(example(node)) for x in node.args)


def _folded(weight: Tensor, widths: list[int], a: int, b: int, difference: int) -> Tensor:
    blocks = list(weight.split_with_sizes(widths, 1))
    blocks[a], blocks[b] = blocks[a] + blocks[difference], blocks[b] - blocks[difference]
    del blocks[difference]
    return torch.cat(blocks, 1)
