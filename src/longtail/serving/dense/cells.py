"""Builds a graph in which each value, or each part of one, is computed only as often as it varies.

A *piece* is a float32 value that has one scope. A *cell* is one number of a piece's rows. A value
whose numbers have several scopes is held as an array of cells, and put together only on demand.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail.serving.dense import nodes
from longtail.serving.dense.facts import TRIED_ROWS, Fact
from longtail.serving.dense.nodes import Node
from longtail.serving.dense.program import ONE_ROW, ROWS
from longtail.serving.scopes import Scope

Cells: TypeAlias = NDArray[np.int64]
"""Each is the number of a piece times 2^32, plus a place in its rows."""

CACHED = "longtail.Cached"
"""Marks where a value passes from an item's scope into a row's."""

_PLACE_BITS = 32
_MOST_RUNS = 64  # Of neighbouring cells, to be sliced out one by one.
# fmt: off
ELEMENTWISE = frozenset([
    "Abs", "Add", "And", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor",
    "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Or", "Pow", "PRelu",
    "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt",
    "Sub", "Sum", "Tanh", "Where",
])
# fmt: on


class Builder:
    """Collects the new graph's nodes. Some of them will turn out not to be needed.

    Attributes:
        scopes: By value. That of a constant, or of what only the count of rows decides, is NONE.
        inputs: The new graph's.
        dims: For some of those, the size of the vectors that their rows are made of.
        cells: Those of the values that are not computed as a whole.
        producers: The old graph's node for each of the others.
    """

    def __init__(self, facts: Mapping[str, Fact], constants: set[str]) -> None:
        self.facts, self.constants, self.nodes = dict(facts), constants, list[Node]()
        self.scopes = dict.fromkeys(constants, Scope.NONE)
        self.inputs, self.dims = set[str](), dict[str, int]()
        self.cells: dict[str, Cells] = {}
        self.producers: dict[str, Node] = {}
        self._pieces: list[str] = []
        self._made: dict[tuple[str, Scope], str] = {}
        self._emitted: dict[bytes, str] = {}

    def declare(self, name: str, scope: Scope, fact: Fact) -> str:
        """Notes a value that the new graph has under this name."""
        self.scopes[name], self.facts[name], self._made[name, scope] = scope, fact, name
        return name

    def emit(
        self, op: str, inputs: Sequence[str], scope: Scope, row: Sequence[int] = (), **given: Any
    ) -> str:
        """Adds a node, unless it is there, that gives a constant or a piece with such rows."""
        return self.add(nodes.make(op, inputs, [], **given), scope, row)

    def add(self, node: Node, scope: Scope, row: Sequence[int] = ()) -> str:
        """As `emit`, for a node that has no output yet."""
        if (key := node.SerializeToString()) not in self._emitted:
            name = self._emitted[key] = f"longtail.{len(self.nodes)}"
            node.output.append(name)
            self.nodes.append(node)
            self.declare(name, scope, fact_of_piece(row) if scope else Fact())
            if not scope:
                self.constants.add(name)
        return self._emitted[key]

    def keep(self, node: Node, scope: Scope) -> None:
        """Takes over a node as it is. Unless its scope is NONE, it is added for that one now."""
        outputs = [name for name in node.output if name]
        self.producers |= dict.fromkeys(outputs, node)
        self.scopes |= dict.fromkeys(outputs, scope)
        if scope:
            self.at(outputs[0], scope)

    def hold(self, name: str, cells: Cells) -> None:
        """Notes a value of the old graph as these cells."""
        self.cells[name] = cells
        self.scopes[name] = Scope(int(np.bitwise_or.reduce(self.scopes_of(cells), axis=None)))

    def integers(self, values: Any) -> str:
        return self.emit("Constant", [], Scope.NONE, value_ints=np.ravel(values).tolist())

    def piece(self, name: str) -> Cells:
        """Numbers the cells of a value that is computed as a whole."""
        if name not in self._pieces:
            self._pieces.append(name)
        row = self.row(name)
        return ((self._pieces.index(name) << _PLACE_BITS) + np.arange(math.prod(row))).reshape(row)

    def row(self, name: str) -> tuple[int, ...]:
        row = self.facts[name].row
        assert row is not None
        return row

    def has_cells(self, name: str) -> bool:
        row = self.facts[name].row
        return row is not None and math.prod(row) > 0

    def is_divided(self, name: str) -> bool:
        """Whether a value's cells have several scopes."""
        return name in self.cells and bool(np.ptp(self.scopes_of(self.cells[name])))

    def scopes_of(self, cells: Cells) -> NDArray[np.int64]:
        each = [self.scopes[name] or Scope.SHARED for name in self._pieces]
        return np.asarray(np.array(each, np.int64)[cells >> _PLACE_BITS])

    def by_piece(self, cells: Cells) -> list[NDArray[np.intp]]:
        """Sorts the positions of some flat cells, and groups those that are of the same piece."""
        order = np.argsort(cells, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(cells[order] >> _PLACE_BITS)) + 1)

    def take(self, cells: Cells, scope: Scope, *, any_shape: bool = False) -> str:
        """Puts cells together as a piece of this scope, in their shape unless any will do."""
        flat = cells.ravel()
        runs = np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)
        if len(runs) <= _MOST_RUNS:
            name = self.joined([self.at(self._run(run), scope) for run in runs], scope)
        else:
            numbers, which = np.unique(flat >> _PLACE_BITS, return_inverse=True)
            pieces = [self._pieces[number] for number in numbers]
            starts = np.cumsum([0, *(math.prod(self.row(one)) for one in pieces)])
            places = self.integers(starts[which] + flat % (1 << _PLACE_BITS))
            every = self.joined([self.at(one, scope) for one in pieces], scope)
            name = self.emit("Gather", [self.flat(every), places], scope, flat.shape, axis=1)
        return name if any_shape else self.shaped(name, cells.shape)

    def joined(self, pieces: Sequence[str], scope: Scope) -> str:
        """Puts the numbers of pieces of this scope side by side."""
        if len(pieces) == 1:
            return pieces[0]
        width = sum(math.prod(self.row(one)) for one in pieces)
        return self.emit("Concat", list(map(self.flat, pieces)), scope, [width], axis=1)

    def shaped(self, piece: str, row: Sequence[int]) -> str:
        if self.row(piece) == tuple(row):
            return piece
        return self.emit("Reshape", [piece, self.integers([-1, *row])], self.scopes[piece], row)

    def at(self, name: str, scope: Scope) -> str:
        """Gives a value for each row of a scope that includes its own."""
        if not name or name in self.constants:
            return name
        if (name, scope) not in self._made:
            own, fact = self.scopes[name], self.facts[name]
            if name in self.cells:
                made = self.take(self.cells[name], scope)
            elif (own, scope) == (Scope.ITEM, Scope.ROW) and self.has_cells(name):
                made = self.emit(CACHED, [self.at(name, own)], scope, self.row(name))
            elif (own, scope) == (Scope.SHARED, Scope.ROW) and fact.axis is not None:
                made = self._repeated(self.at(name, own), fact)
            else:
                made = self._copy(self.producers[name], scope)[name]
            self._made[name, scope] = made
        return self._made[name, scope]

    def broadcast(self, name: str, scope: Scope) -> str:
        """As `at`, for an operand whose one shared row may stand for all."""
        shared = self.scopes.get(name) == Scope.SHARED and self.facts[name].axis is not None
        return self.at(name, Scope.SHARED if shared else scope)

    def flat(self, piece: str) -> str:
        return self.shaped(piece, [math.prod(self.row(piece))])

    def _run(self, run: Cells) -> str:
        piece, start = self._pieces[int(run[0] >> _PLACE_BITS)], int(run[0] % (1 << _PLACE_BITS))
        if len(run) == math.prod(self.row(piece)):
            return piece
        scope = self.scopes[piece] or Scope.SHARED
        bounds = map(self.integers, (start, start + len(run), 1))
        return self.emit("Slice", [self.flat(self.at(piece, scope)), *bounds], scope, [len(run)])

    def _rows(self, scope: Scope) -> str:
        return ONE_ROW if scope == Scope.SHARED else ROWS

    def _sizes(self, *parts: str) -> str:
        return self._unlike_others(nodes.make("Concat", parts, [], axis=0))

    def _unlike_others(self, node: Node) -> str:
        """Adds a node whose output is no piece."""
        node.output.append(name := f"longtail.{len(self.nodes)}")
        self.nodes.append(node)
        return name

    def _repeated(self, name: str, fact: Fact) -> str:
        assert fact.axis is not None
        ones = [self.integers(1)] * (len(fact.dims) - 1 - fact.axis)
        made = self._unlike_others(nodes.make("Expand", [name, self._sizes(ROWS, *ones)], []))
        return self.declare(made, Scope.ROW, fact)

    def _copy(self, node: Node, scope: Scope) -> dict[str, str]:
        """Adds one of the old graph's nodes, for the rows of a scope. Gives its outputs' names."""
        if node.op_type == "Shape" and self.facts[node.input[0]].axis == 0:
            return {node.output[0]: self._shape(node, scope)}
        names = {name: f"{name}:{scope.name}" for name in node.output if name}
        read = self.broadcast if self._broadcasts(node, scope) else self.at
        outputs = [names.get(name, "") for name in node.output]
        self.nodes.append(nodes.renamed(node, lambda name: read(name, scope), outputs))
        for name, made in names.items():
            self._made[name, scope] = self.declare(made, scope, self.facts[name])
        return names

    def _broadcasts(self, node: Node, scope: Scope) -> bool:
        """Whether an operand that is not shared gives the result its rows."""
        result = self.facts[next(filter(None, node.output))]
        batched = node.op_type == "MatMul" and result.axis == 0 and len(result.dims) > 2
        if node.op_type not in ELEMENTWISE and not batched:
            return False
        varying = [name for name in node.input if name and name not in self.constants]
        lined_up = result.axis is not None and all(
            (self.facts[name].axis, len(self.facts[name].dims)) == (result.axis, len(result.dims))
            for name in varying
        )
        leading = varying[:1] if node.op_type in ("PRelu", "Clip") else varying
        return lined_up and any(self.scopes[name] != Scope.SHARED for name in leading)

    def _shape(self, node: Node, scope: Scope) -> str:
        """Gives a shape without computing the value for the scope's rows."""
        (name,), (start, end) = node.input, map(nodes.attributes(node).get, ("start", "end"))
        if end == 1 and not start:
            return self._rows(scope)
        if (row := self.facts[name].row) is not None:
            rest = [self.integers(size) for size in row]
        else:
            whole = self.at(name, Scope.SHARED if self.scopes[name] == Scope.SHARED else scope)
            if self.scopes[whole] == scope or (start or 0) > 0:
                return self._unlike_others(nodes.renamed(node, lambda _: whole, []))
            rest = [self._unlike_others(nodes.make("Shape", [whole], [], start=1))]
        bounds = map(self.integers, (start or 0, 2**31 if end is None else end))
        every = self._sizes(self._rows(scope), *rest)
        return self._unlike_others(nodes.make("Slice", [every, *bounds], []))


def groups(scopes: NDArray[np.int64]) -> list[tuple[Scope, Any]]:
    """Lists the scopes that there are, from the narrowest on, each with a mask of its places."""
    return [(Scope(int(scope)), scopes == scope) for scope in np.unique(scopes)]


def fact_of_piece(row: Sequence[int]) -> Fact:
    return Fact((TRIED_ROWS, *row), is_float=True, axis=0, row=tuple(row))
