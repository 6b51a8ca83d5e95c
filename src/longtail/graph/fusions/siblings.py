"""Linear layers on one input, such as experts and their gates, as one wider product.

The input is then read once, and its gradient is one product where it was a sum of several.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from longtail.graph.fusions._calls import (
    call_before,
    example,
    is_float,
    named,
    substitute,
    undisturbed,
)
from longtail.graph.nodes import argument


def rewrite(graph: Graph) -> int:
    by_input: dict[Any, list[Node]] = defaultdict(list)
    for node in named(graph, "linear"):
        if len(node.args) >= 2 and is_float(node, 2) and _has_own_weights(node):
            family = by_input[node.args[0]]
            if not family or undisturbed(family[0], node):
                family.append(node)
    families = [family for family in by_input.values() if len(family) > 1]
    for family in families:
        first = family[0]
        weights = [node.args[1] for node in family]
        biases = [argument(node, 2, "bias") for node in family]
        joined = call_before(first, _joined, first.args[0], weights, biases)
        for number, node in enumerate(family):
            substitute(node, call_before(node, operator.getitem, joined, number))
    return len(families)


def _has_own_weights(node: Node) -> bool:
    """Inputs of the graph, which exist before any sibling runs."""
    weight: Any = node.args[1]
    bias = argument(node, 2, "bias")
    if not is_float(weight, 2) or weight.op != "placeholder":
        return False
    if bias is None:
        return True
    fits = is_float(bias, 1) and str(example(bias).shape[0]) == str(example(weight).shape[0])
    return fits and bias.op == "placeholder"


def _joined(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    widths, bias = [weight.shape[0] for weight in weights], None
    if any(one is not None for one in biases):
        pairs = zip(biases, widths, strict=True)
        bias = torch.cat([x.new_zeros(width) if one is None else one for one, width in pairs])
    parts = torch.nn.functional.linear(x, torch.cat(weights), bias).split_with_sizes(widths, 1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]
