"""Inspects an ATen graph, adding no guard on a symbolic size, and drops its needless views."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
_RESHAPES = [aten.view.default, aten._unsafe_view.default, aten.expand.default]
_RESHAPES += [aten.unsqueeze.default, aten.squeeze.dim, aten.t.default]


def value(node: object) -> Any:
    """What a node gave when it was traced: fake tensors, whose sizes may be symbols."""
    return node.meta.get("val") if isinstance(node, Node) else node


def calls(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def expression(size: Any) -> Any:
    """A number, or a SymPy expression. Two that are equal are equal at every call."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def shape_of(x: Tensor) -> tuple[Any, ...]:
    return tuple(map(expression, x.shape))


def layout_of(x: Tensor) -> tuple[Any, ...]:
    return shape_of(x), tuple(map(expression, x.stride())), x.dtype


def is_plain(x: Any, *dtypes: torch.dtype) -> bool:
    """Whether this is an ordinary tensor on the CPU, of one of these types if any are given."""
    return (
        isinstance(x, Tensor)
        and x.device.type == "cpu"
        and x.layout == torch.strided
        and not (x.is_complex() or x.is_quantized or x.is_neg())
        and (not dtypes or x.dtype in dtypes)
    )


def is_contiguous(x: Tensor) -> bool:
    """For any batch that is not empty."""
    expected = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if expression(size) != 1 and _for_example(stride) != expected:
            return False
        expected *= _for_example(size)
    return True


def has_contiguous_rows(x: Tensor) -> bool:
    return 1 in (expression(x.stride(-1)), expression(x.shape[-1]))


def _for_example(size: Any) -> int:
    size = expression(size)
    if isinstance(size, int):
        return size
    return int(size.xreplace({s: 5040 * (2 + hash(s.name) % 9973) for s in size.free_symbols}))


def add_call(before: Node, target: Callable[..., Any], args: Sequence[Any], result: Any) -> Node:
    """A new node, which gives `result` when traced."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args))
    node.meta["val"] = result
    return node


def replace(old: Node, new: Node, *spent: Node) -> None:
    """Use `new` for `old`, and erase `old` and whichever of `spent` nothing else uses."""
    old.replace_all_uses_with(new)
    erase_unused([old, *spent])


def erase_unused(nodes: Iterable[Node]) -> None:
    """Users must come before what they use."""
    for node in nodes:
        if not node.users and not node._erased:
            node.graph.erase_node(node)


def outputs_of(graph: Graph) -> list[Any]:
    (output,) = graph.find_nodes(op="output")
    return list(output.args[0])


def drop_idle_views(graph: Graph) -> None:
    """Never makes an input an output, or two outputs one: torch has noted which are which."""
    (output,) = graph.find_nodes(op="output")
    for node in list(graph.nodes):
        source = _same_as(node)
        if source is None:
            continue
        if output not in node.users or not (source.op == "placeholder" or output in source.users):
            replace(node, source, *(x for x in node.all_input_nodes[:1] if x is not source))


def _same_as(node: Any) -> Node | None:
    if calls(node, aten.alias.default, aten.detach.default):
        return node.args[0]  # type: ignore[no-any-return]
    source = node
    for _ in range(2):
        if not calls(source, *_RESHAPES):
            return None
        source = source.args[0]
        if layout_of(value(source)) == layout_of(value(node)):
            return source  # type: ignore[no-any-return]
    return None
