"""Which buffer each result goes to, and for how long that buffer is needed.

Time counts nodes, through the forward graph and on through the backward one.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from longtail.graph.kernels import may_overwrite, writer
from longtail.graph.nodes import calls, expression, layout_of, outputs_of, value
from longtail.torch_internals import OpOverload, pytree, storage_id

_Result: TypeAlias = tuple[Node, int]


@dataclass(eq=False)
class Buffer:
    """Memory for one result, and for those that then overwrite it.

    Attributes:
        size: its bytes, or 0 if they depend on the call.
        saved: whether it crosses from forward to backward.
        escapes: whether anything outside the graphs may keep it, as with outputs and gradients.
    """

    number: int
    name: str
    dtype: torch.dtype
    size: int
    born: int
    dies: int
    saved: bool = False
    escapes: bool = False
    results: int = 1


class Liveness:
    """Assigns each result a buffer, tracing every view back to the results that it is of.

    Args:
        saved: the inputs of `backward` that come from `forward`, with their places as outputs.

    Attributes:
        places: for each node that writes where it is told, a new buffer for each of its results,
            or the argument that the result overwrites.
    """

    def __init__(self, forward: Graph, backward: Graph | None, saved: Mapping[Node, int]) -> None:
        self.buffers: list[Buffer] = []
        self.places: dict[Node, list[Buffer | Node]] = {}
        self._saved, self._outputs = saved, outputs_of(forward)
        self._roots: dict[Any, set[_Result]] = defaultdict(set)
        self._whole: dict[Node, _Result] = {}  # The nodes that are results, and not their views.
        self._last_use: dict[_Result, int] = {}
        self._crossing: set[_Result] = set()
        self._escaping: set[_Result] = set()
        self._buffer: dict[_Result, Buffer] = {}
        nodes = [*forward.nodes, *(backward.nodes if backward else ())]
        for time, node in enumerate(nodes):
            self._follow(node, time, node.graph is forward)
        for time, node in enumerate(nodes):
            if node in self.places:
                self._place(node, time)

    def is_in_arena(self, node: Node) -> bool:
        """Whether it is, or is a view of, buffers that stay within the graphs."""
        return bool(self._roots[node]) and not self._roots[node] & self._escaping

    def _follow(self, node: Node, time: int, forward: bool) -> None:
        read = set().union(*(self._roots[x] for x in node.all_input_nodes))
        self._last_use |= dict.fromkeys(read, time)
        if node in self._saved:
            self._roots[node] = self._roots[self._outputs[self._saved[node]]]
        elif node.op == "output" and forward:
            kept = set(self._saved.values())
            for place, x in enumerate(self._outputs):
                if isinstance(x, Node):
                    (self._crossing if place in kept else self._escaping).update(self._roots[x])
        elif node.op == "output":
            self._escaping |= read
        elif node.op == "call_function":
            self._follow_call(node, time, read)

    def _follow_call(self, node: Node, time: int, read: set[_Result]) -> None:
        source: Any = node.args[0] if node.args else None
        if writer(node):
            self.places[node] = []
            self._last_use |= {(node, i): time for i, _ in enumerate(results_of(node))}
            if isinstance(value(node), torch.Tensor):
                self._whole[node] = (node, 0)
        elif calls(node, operator.getitem) and source in self.places:
            self._whole[node] = (source, int(node.args[1]))  # type: ignore[arg-type]
        elif not calls(node, operator.getitem) and not _is_aten(node):
            self._escaping |= read  # Another library's operator may keep what it is given.
        elif _may_be_view(node):
            self._roots[node] = read
        if node in self._whole:
            self._roots[node] = {self._whole[node]}

    def _place(self, node: Node, time: int) -> None:
        spare = list(self._dying_arguments(node, time))
        for i, x in enumerate(results_of(node)):
            taken = next((one for one in spare if layout_of(value(one)) == layout_of(x)), None)
            if taken is None:
                size = expression(x.numel()) * x.itemsize
                fixed = size if isinstance(size, int) else 0
                buffer = Buffer(len(self.buffers), node.name, x.dtype, fixed, time, time)
                self.buffers.append(buffer)
            else:
                spare.remove(taken)
                buffer = self._buffer[self._whole[taken]]
                buffer.results += 1
            self.places[node].append(taken or buffer)
            self._buffer[node, i] = buffer
            buffer.dies = self._last_use[node, i]
            buffer.saved, buffer.escapes = (node, i) in self._crossing, (node, i) in self._escaping

    def _dying_arguments(self, node: Node, time: int) -> Iterator[Node]:
        """Yield the arguments that the node may overwrite, reads last, and has no other view of."""
        for x in may_overwrite(node):
            result = self._whole.get(x)
            if result is None or self._last_use[result] != time or result in self._escaping:
                continue
            if all(y is x or result not in self._roots[y] for y in node.all_input_nodes):
                yield x


def results_of(node: Node) -> list[torch.Tensor]:
    result = value(node)
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def _may_be_view(node: Node) -> bool:
    """Whether a result may share memory with an argument. Not every schema says so."""
    if not isinstance(node.target, OpOverload):
        return True
    if any(one.alias_info for one in node.target._schema.returns) or "unsafe" in str(node.target):
        return True
    return bool(_storages([value(node)]) & _storages(list(map(value, node.all_input_nodes))))


def _storages(values: list[Any]) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor))
    return {storage_id(x) for x in tensors if x.layout == torch.strided}
