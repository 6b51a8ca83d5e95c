"""A gate over experts, `(w.unsqueeze(2) * torch.stack(outputs, 1)).sum(1)`, with nothing stacked.

It becomes a sum of products, which `elementwise` then runs in one pass each way.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph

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
from longtail.graph.nodes import shape_of


def rewrite(graph: Graph) -> int:
    count = 0
    for total in named(graph, "sum"):
        product: Any = total.args[0] if along(total, "sum", 1, 3) else None
        if name_of(product) != "mul" or len(product.args) != 2 or not is_float(product, 3):
            continue
        weights, stack = sorted(product.args, key=lambda x: name_of(x) == "stack")
        if not (along(stack, "stack", 1, 3) and is_float(stack, 3) and is_float(weights, 3)):
            continue
        if shape_of(example(weights)) != (*shape_of(example(stack))[:2], 1):
            continue
        if len(product.users) == 1 and undisturbed(stack, total):
            substitute(total, call_before(total, _mix, weights, stack.args[0]), product, stack)
            count += 1
    return count


def _mix(weights: torch.Tensor, outputs: list[torch.Tensor]) -> torch.Tensor:
    products = map(torch.mul, torch.split(weights.squeeze(2), 1, dim=1), outputs)
    return functools.reduce(torch.add, products).contiguous()
