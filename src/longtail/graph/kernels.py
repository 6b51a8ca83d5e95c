"""Operations that write into memory which they are given, as `f(*args, out=...)`."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from longtail.graph.nodes import aten, is_contiguous, is_plain, value
from longtail.torch_internals import OpOverload

Function: TypeAlias = Callable[..., Any]


class Kernel:
    """The target of a node that a fusion has made. It is called with `out`, and returns it."""

    __name__: str
    elementwise = False  # If so, a result may overwrite an argument that is laid out as it is.

    def __call__(self, *args: Any, out: Any) -> Any:
        raise NotImplementedError


_LIBRARY = torch.library.Library("longtail", "FRAGMENT")  # type: ignore[no-untyped-call]
_WRITERS: dict[Any, Function] = {}


def core_operator(schema: str, allocate: Function, write: Function) -> Any:
    """Define a torch operator, for a fusion that comes before autograd.

    Args:
        allocate: makes the empty results from the arguments.
        write: fills `out` from the arguments, and returns it.
    """
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, lambda *args: write(*args, out=allocate(*args)), "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"longtail::{name}", allocate, lib=_LIBRARY)
    operator = getattr(torch.ops.longtail, name).default
    _WRITERS[operator] = write
    return operator


def writer(node: Node) -> Function | None:
    """Find a function that does this node's work into `out`. None if it allocates for itself."""
    target, result = node.target, value(node)
    if isinstance(target, Kernel):
        return target
    if target in _WRITERS and isinstance(result, tuple):
        return _WRITERS[target]
    if not isinstance(target, OpOverload) or not is_plain(result):
        return None
    if not all(is_plain(x) for x in map(value, node.all_input_nodes) if isinstance(x, Tensor)):
        return None
    if not (is_contiguous(result) or torch.Tag.pointwise in target.tags):
        return None
    return _WRITERS.get(target) or _out_variant(target)


def may_overwrite(node: Node) -> list[Node]:
    """The arguments whose memory this node's results may take, if they are laid out alike."""
    target = node.target
    if target in (aten.index_add.default, aten.index_copy.default, aten.scatter_add.default):
        return [] if node.args[0] in node.args[1:] else node.all_input_nodes[:1]
    pointwise = isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags
    return node.all_input_nodes if pointwise or getattr(target, "elementwise", False) else []


def keywords(node: Node) -> dict[str, Any]:
    """Return the keywords for the node's writer, less those that `out` already implies."""
    own = node.target in _WRITERS or not isinstance(node.target, OpOverload)
    skipped = _OPTIONS if own or "layout" in _names(node.target) else ()
    return {name: x for name, x in node.kwargs.items() if name not in skipped}


_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
# Their results are sized by values, or are not written at all.
_UNFIT = (aten.nonzero, aten.masked_select, aten.empty, aten.empty_strided, aten.arange)


def _names(operator: Any) -> list[str]:
    return [one.name for one in operator._schema.arguments]


@functools.cache
def _out_variant(operator: Any) -> Function | None:
    schema = operator._schema
    if operator.namespace != "aten" or operator.overloadpacket in _UNFIT:
        return None
    if any(one.alias_info for one in schema.arguments):
        return None
    if torch.Tag.dynamic_output_shape in operator.tags:
        return None
    factory = "layout" in _names(operator)
    wanted = [(a.name, a.type) for a in schema.arguments if not (factory and a.name in _OPTIONS)]
    for overload in operator.overloadpacket.overloads():
        variant = getattr(operator.overloadpacket, overload)
        *arguments, last = variant._schema.arguments or [None]
        # A generated variant allocates its result all the same, and then copies it.
        if last is None or not last.is_out or torch.Tag.generated in variant.tags:
            continue
        if [(a.name, a.type) for a in arguments] == wanted:
            return variant._op if last.name == "out" else _renamed(variant._op, last.name)
    return None


def _renamed(function: Function, name: str) -> Function:
    return lambda *args, out, **kwargs: function(*args, **kwargs, **{name: out})


def _zeros(*_: Any, out: Tensor) -> Tensor:
    return out.zero_()


def _full(*args: Any, out: Tensor) -> Tensor:
    return out.fill_(args[-1])


def _copy(x: Tensor, *, out: Tensor) -> Tensor:
    return out.copy_(x)


def _slice_backward(grad: Tensor, _: Any, *where: int, out: Tensor) -> Tensor:
    aten.slice.Tensor(out.zero_(), *where).copy_(grad)
    return out


def _select_backward(grad: Tensor, _: Any, dim: int, index: int, *, out: Tensor) -> Tensor:
    out.zero_().select(dim, index).copy_(grad)
    return out


_WRITERS |= {
    aten.new_zeros.default: _zeros,
    aten.zeros_like.default: _zeros,
    aten.new_full.default: _full,
    aten.full_like.default: _full,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.relu.default: lambda x, *, out: torch.clamp_min(x, 0, out=out),
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
}
