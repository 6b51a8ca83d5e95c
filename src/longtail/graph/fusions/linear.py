"""A matrix product with its bias and ReLU, or in backward with the ReLU's mask, in the core.

Each element is finished while it is still in a register.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from longtail._core import current_isa, dense
from longtail.graph.kernels import Kernel
from longtail.graph.layers import PRODUCT_INSTRUCTION_SETS
from longtail.graph.nodes import (
    add_call,
    aten,
    calls,
    has_contiguous_rows,
    is_contiguous,
    is_plain,
    only_user,
    replace,
    shape_of,
    value,
)
from longtail.torch_internals import to_dlpack


class Product(Kernel):
    """a @ b + bias, either perhaps stored transposed; then the ReLU, or 0 where gate <= 0."""

    def __init__(self, transposed: tuple[bool, bool], activation: str) -> None:
        self.__name__ = f"product_{activation}".strip("_")
        self._transposed, self._relu = transposed, activation == "relu"
        self.packing: dense.Packing | None = None

    def __call__(self, *args: Any, out: Tensor) -> Tensor:
        a, b, bias, gate = args
        dense.product(
            to_dlpack(a),
            self._transposed[0],
            to_dlpack(b),
            self._transposed[1],
            bias if bias is None else to_dlpack(bias),
            self._relu,
            gate if gate is None else to_dlpack(gate),
            to_dlpack(out),
            self.packing,
            torch.get_num_threads(),
        )
        return out


def rewrite(graph: Graph) -> int:
    if current_isa() not in PRODUCT_INSTRUCTION_SETS:
        return 0
    products = [node for node in graph.nodes if _suits(node)]
    for node in products:
        *bias, a, b = node.args
        last, activation, gate = node, "", None
        if (user := only_user(node)) is not None and calls(user, aten.relu.default):
            last, activation = user, "relu"
        elif user is not None and _masks(user, node):
            last, activation, gate = user, "masked", user.args[1]
        (left, left_turned), (right, right_turned) = _stored(a), _stored(b)
        product = Product((left_turned, right_turned), activation)
        arguments = left, right, bias[0] if bias else None, gate
        turns = [x for x in (a, b) if calls(x, aten.t.default)]
        replace(last, add_call(last, product, arguments, value(last)), node, *turns)
    return len(products)


def _suits(node: Node) -> bool:
    if not calls(node, aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    if not all(is_plain(value(x), torch.float32) for x in (node, *node.args)):
        return False
    first = value(node.args[0])
    return calls(node, aten.mm.default) or (
        shape_of(first) == shape_of(value(node))[1:] and is_contiguous(first)
    )


def _masks(user: Node, node: Node) -> bool:
    if not calls(user, aten.threshold_backward.default) or user.args[1] is node:
        return False
    gate = value(user.args[1])
    fits = is_plain(gate, torch.float32) and shape_of(gate) == shape_of(value(node))
    return (
        fits and user.args[2] in (0,) and has_contiguous_rows(gate) and is_contiguous(value(user))
    )


def _stored(x: Any) -> tuple[Node, bool]:
    return (x.args[0], True) if calls(x, aten.t.default) else (x, False)
