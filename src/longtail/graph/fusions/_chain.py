"""Replaces a group of elementwise nodes with one call into the core."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from longtail._core import dense
from longtail.graph.fusions._formulas import Term, copy
from longtail.graph.kernels import Kernel
from longtail.graph.nodes import add_call, aten, calls, erase_unused, value
from longtail.torch_internals import to_dlpack

Keep = dense.Keep


class Chain(Kernel):
    """Takes the shape that it works over, its tensors, and its numbers."""

    elementwise = True

    def __init__(self, name: str, chain: dense.Chain) -> None:
        self.__name__, self._run = name, chain.run

    def __call__(self, *args: Any, out: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        shape, tensors, numbers = args
        threads = torch.get_num_threads()
        self._run(shape, [*map(to_dlpack, tensors)], numbers, [*map(to_dlpack, out)], threads)
        return out


def fuse(members: Mapping[Node, tuple[Any, dense.Keep]], shape: Any, before: Node) -> None:
    """Each member comes with its formula and with what is kept of that, in the graph's order."""
    kept = [node for node in members if any(user not in members for user in node.users)]
    steps = _Steps(members)
    results = [steps.result(node) for node in kept]
    tensors = [x for x in steps.operands if isinstance(value(x), Tensor)]
    numbers = [x for x in steps.operands if not isinstance(value(x), Tensor)]
    number = {x: i for i, x in enumerate([*tensors, *numbers, *steps.terms.values()])}
    chain = dense.Chain(
        len(steps.operands),
        [(op, [number[x] for x in (sources * 3)[:3]]) for op, sources in steps.terms],
        [(number[x], members[node][1]) for x, node in zip(results, kept, strict=True)],
    )
    name = "_".join(dict.fromkeys(str(node.target).split(".")[1].strip("_") for node in members))
    arguments = (
        (1, 1, 1, *shape)[-3:],
        tensors,
        [x if isinstance(x, Node) else float(x) for x in numbers],
    )
    call = add_call(before, Chain(name, chain), arguments, tuple(map(value, kept)))
    for i, node in enumerate(kept):
        node.replace_all_uses_with(add_call(before, operator.getitem, (call, i), value(node)))
    erase_unused([*reversed(list(members)), *steps.skipped])


class _Steps:
    """Lists the operands and the distinct terms behind some nodes, each after its sources."""

    def __init__(self, members: Mapping[Node, tuple[Any, dense.Keep]]) -> None:
        self.operands: dict[Any, None] = {}
        self.terms: dict[Any, int] = {}
        self.skipped: list[Node] = []
        self._members = members
        self._known: dict[Node, Any] = {}

    def result(self, node: Node) -> Any:
        """Never an operand as it is, since another result may overwrite that."""
        found = self._visit(node)
        stored = self._members[node][1] == Keep.ALL
        return (
            self._visit(copy(self._members[node][0]))
            if stored and found in self.operands
            else found
        )

    def _visit(self, x: Any) -> Any:
        if isinstance(x, Term):
            step = x.op, tuple(map(self._visit, x.sources))
            return self.terms.setdefault(step, len(self.terms))
        if x in self._members:
            if x not in self._known:
                self._known[x] = self._visit(self._members[x][0])
            return self._known[x]
        while calls(x, aten.expand.default):  # The core broadcasts for itself.
            self.skipped.append(x)
            x = x.args[0]
        operand = x if isinstance(x, Node) else repr(float(x))  # As text, -0.0 is not 0.0.
        self.operands[operand] = None
        return operand
