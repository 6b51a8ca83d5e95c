"""The fusions, a file each. Each has `rewrite(graph)`, which returns how often it applied."""

from collections import Counter
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

from torch.fx import Graph

from longtail.graph.fusions import (
    batch_norm,
    concat_cast,
    difference,
    elementwise,
    fm,
    linear,
    mixture,
    packed_weights,
    pair_dots,
    select_constant,
    siblings,
    split_concat,
)

# These see the calls that the user wrote, and autograd then derives their backward.
BEFORE_AUTOGRAD = (difference, siblings, fm, pair_dots, mixture)
# These see ATen operators, in the forward and in the backward.
AFTER_AUTOGRAD = (batch_norm, split_concat, concat_cast, linear, select_constant, elementwise)
FOR_INFERENCE = (packed_weights,)


def apply(fusions: Sequence[ModuleType], graph: Graph, without: Collection[str]) -> Counter[str]:
    return +Counter({name(one): one.rewrite(graph) for one in fusions if name(one) not in without})


def decompositions(without: Collection[str]) -> dict[Any, Any]:
    """The operators to take apart while autograd traces, so that their parts can be fused."""
    wanted = [one for one in (batch_norm, elementwise) if name(one) not in without]
    return {operator: rule for one in wanted for operator, rule in one.DECOMPOSITIONS.items()}


def name(fusion: ModuleType) -> str:
    return fusion.__name__.rpartition(".")[2]
