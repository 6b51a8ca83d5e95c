"""Rewrites a graph so that what rows share is computed once, and what an item decides is kept.

A node whose operands have one scope runs in that scope. One whose operands mix scopes is taken
apart if there is a rule for it, and otherwise runs for every row.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np

from longtail.serving.dense import nodes
from longtail.serving.dense.cells import CACHED, ELEMENTWISE, Builder, Cells, fact_of_piece, groups
from longtail.serving.dense.facts import TRIED_ROWS, Fact
from longtail.serving.dense.lowering import lowered
from longtail.serving.dense.nodes import Node
from longtail.serving.dense.products import Products
from longtail.serving.dense.program import POLYNOMIALS, STEP, Graph, Program
from longtail.serving.scopes import Part, Scope
from longtail.serving.sessions import OnnxSession

ITEMS = "longtail.items"
"""The input that has what was kept for each row's item."""

_ROW_APART = 1 << 58  # Tells the cells of one row from the next row's.
# fmt: off
_MOVES = frozenset([
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
])
_REDUCTIONS = frozenset([
    "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
])
# fmt: on


class Programs(NamedTuple):
    """What runs for each request, and what gives the parts of `ITEMS`, of this width in all."""

    request: Program
    items: Program | None = None
    width: int = 0


def share(
    graph: Graph,
    facts: Mapping[str, Fact],
    parts: Mapping[str, Sequence[Part]],
    outputs: Sequence[str],
    *,
    in_core: bool = True,
) -> Programs:
    """Makes the programs for some outputs, whose inputs come in these parts.

    An output that depends only on shared columns has one row.
    """
    built, kept = Builder(facts, graph.constants()), nodes.needed(graph.nodes, outputs)
    for name, some in parts.items():
        _add_input(built, name, some)
    rewriter = _Rewriter(built, graph, kept, outputs, in_core)
    for node in kept:
        rewriter.visit(node)
    shares = any(built.scopes[name] == Scope.SHARED for name in built.inputs)
    once = {n for n in outputs if shares and built.scopes[n] <= Scope.SHARED and facts[n].axis == 0}
    results = [built.at(name, Scope.SHARED if name in once else Scope.ROW) for name in outputs]
    inputs = {part.name: graph.inputs[name] for name, some in parts.items() for part in some}
    graph = graph._replace(nodes=list(lowered(built)), inputs=inputs | {ITEMS: nodes.FLOATS})
    marks = [node for node in nodes.needed(graph.nodes, results) if node.op_type == CACHED]
    if not marks:
        return Programs(Program(graph, results))
    widths = [math.prod(built.row(mark.output[0])) for mark in marks]
    items = Program(graph, [mark.input[0] for mark in marks])
    starts = dict(zip((mark.output[0] for mark in marks), accumulate([0, *widths]), strict=False))
    reading = [one for node in graph.nodes for one in _reading_items(node, starts, built)]
    return Programs(Program(graph._replace(nodes=reading), results), items, sum(widths))


def _add_input(built: Builder, name: str, parts: Sequence[Part]) -> None:
    if len(parts) == 1:
        built.inputs.add(built.declare(name, parts[0].scope, built.facts[name]))
        return
    row = built.row(name)
    cells = np.empty(math.prod(row), np.int64)
    for part in parts:
        built.inputs.add(built.declare(part.name, part.scope, fact_of_piece([len(part.places)])))
        built.dims[part.name] = row[-1] if len(row) == 2 else 0
        cells[part.places] = built.piece(part.name)
    built.hold(name, cells.reshape(row))


def _reading_items(node: Node, starts: Mapping[str, int], built: Builder) -> Iterator[Node]:
    """Turns a mark into a slice of `ITEMS`. A sum in the core reads its columns where they are."""
    if (name := node.output[0]) in starts:
        row = built.row(name)
        sizes = {"start": [starts[name]], "end": [starts[name] + math.prod(row)], "axis": [1]}
        for part, values in (sizes | {"shape": [-1, *row]}).items():
            yield nodes.make("Constant", [], [f"{name}:{part}"], value_ints=values)
        yield nodes.make("Slice", [ITEMS, *(f"{name}:{part}" for part in sizes)], [f"{name}:flat"])
        yield nodes.make("Reshape", [f"{name}:flat", f"{name}:shape"], [name])
    elif node.op_type == STEP and node.input[0] in starts and not node.input[1]:
        given = nodes.attributes(node) | {"first": starts[node.input[0]]}
        yield nodes.make(STEP, [ITEMS, *node.input[1:]], node.output, **given)
    else:
        yield node


class _Rewriter:
    """Visits the old graph's nodes in order. A rule tells whether it could take its node apart."""

    def __init__(
        self,
        built: Builder,
        graph: Graph,
        kept: Sequence[Node],
        outputs: Sequence[str],
        in_core: bool,
    ) -> None:
        self._built, self._header, self._facts = built, graph.header, built.facts
        products = Products(built, self._cells_of, kept, outputs, in_core)
        self._linear = dict.fromkeys(["Gemm", "MatMul"], products.layer)
        self._linear |= dict.fromkeys(["ReduceSum", "ReduceMean"], products.sum)
        self._known: dict[str, Cells] = {}
        self._rules: dict[str, Callable[[Node], bool]] = {
            **dict.fromkeys(_MOVES, self._move),
            **dict.fromkeys([*ELEMENTWISE, "BatchNormalization"], self._elementwise),
            **dict.fromkeys(_REDUCTIONS, self._reduction),
            **dict.fromkeys(["LayerNormalization", "LogSoftmax", "Softmax"], self._along_axis),
            "MatMul": self._pairs,
            POLYNOMIALS: self._polynomials,
        }

    def visit(self, node: Node) -> None:
        built, read = self._built, nodes.reads(node)
        outputs = [name for name in node.output if name]
        if outputs[0] in built.constants:
            built.nodes.append(node)
            return
        linear = self._linear.get(node.op_type)
        if outputs[0] in built.cells or (linear and linear(node)):
            return
        scopes = [built.scopes[name] for name in read]
        mixed = len({*scopes} - {Scope.NONE}) > 1 or any(map(built.is_divided, read))
        rule = self._rules.get(node.op_type) if mixed and not node.domain else None
        if rule and all(map(built.has_cells, outputs)) and rule(node):
            return
        scope = Scope.ROW if self._facts[outputs[0]].crosses_rows else reduce(or_, scopes)
        if node.op_type == "Shape" and self._facts[read[0]].axis == 0:
            only_rows = {"start": 0} | nodes.attributes(node) == {"start": 0, "end": 1}
            scope = Scope.NONE if only_rows or self._facts[read[0]].row is not None else scope
        built.keep(node, scope)

    def _cells_of(self, name: str) -> Cells:
        """Gives a value's cells, from before they were moved about."""
        built = self._built
        if name not in built.cells and name not in self._known:
            node = built.producers.get(name)
            moved = self._moved(node) if node and node.op_type in _MOVES else {}
            self._known |= moved or {name: built.piece(name)}
        return built.cells[name] if name in built.cells else self._known[name]

    def _moved(self, node: Node) -> dict[str, Cells]:
        """Runs a node that only moves numbers, on its operands' cells."""
        data = node.input if node.op_type == "Concat" else node.input[:1]
        fed = {name: self._facts[name].integers for name in node.input[len(data) :] if name}
        if any(self._facts[name].row is None for name in (*data, *node.output)) or any(
            value is None or self._built.scopes[name] for name, value in fed.items()
        ):
            return {}
        for name in data:
            fed[name] = np.add.outer(np.arange(TRIED_ROWS) * _ROW_APART, self._cells_of(name))
        types = dict.fromkeys(fed, nodes.INTEGERS)
        session = OnnxSession(
            nodes.write(self._header, [node], types, node.output, {}), node.output
        )
        found = session.evaluate({name: np.asarray(value) for name, value in fed.items()})
        if any((np.diff(cells, axis=0) != _ROW_APART).any() for cells in found):
            return {}
        return {name: np.asarray(cells[0]) for name, cells in zip(node.output, found, strict=True)}

    def _move(self, node: Node) -> bool:
        for name, cells in (moved := self._moved(node)).items():
            self._built.hold(name, cells)
        return bool(moved)

    def _elementwise(self, node: Node) -> bool:
        built, row = self._built, self._built.row(node.output[0])
        varying = [name for name in node.input if name and name not in built.constants]
        if len(node.output) > 1 or not all(
            built.has_cells(name) and len(built.row(name)) == len(row) for name in varying
        ):
            return False
        cells = {name: np.broadcast_to(self._cells_of(name), row) for name in varying}
        scopes = reduce(or_, map(built.scopes_of, cells.values()))
        if not np.ptp(scopes) and scopes.flat[0] == Scope.ROW:
            return False

        def operand(name: str, scope: Scope, chosen: Cells) -> str:
            if name in cells:
                return built.take(cells[name][chosen], scope)
            dims = self._facts[name].dims
            if not dims:
                return name
            if node.op_type == "BatchNormalization":
                dims += (1,) * (len(row) - 1)
            places = np.broadcast_to(np.arange(math.prod(dims)).reshape(dims), (1, *row))[0]
            flat = built.emit("Reshape", [name, built.integers(-1)], Scope.NONE)
            return built.emit("Gather", [flat, built.integers(places[chosen])], Scope.NONE)

        result = np.empty(row, np.int64)
        for scope, chosen in groups(scopes):
            part = nodes.renamed(node, lambda name: operand(name, scope, chosen), [])  # noqa: B023
            result[chosen] = built.piece(built.add(part, scope, [int(chosen.sum())]))
        built.hold(node.output[0], result)
        return True

    def _reduction(self, node: Node) -> bool:
        axes = self._facts[node.input[1]].integers if len(node.input) > 1 else None
        rank = len(self._facts[node.input[0]].dims)
        return axes is not None and axes.size > 0 and min(axes % rank) > 1 and self._by_field(node)

    def _along_axis(self, node: Node) -> bool:
        rank = len(self._facts[node.output[0]].dims)
        return nodes.attributes(node).get("axis", -1) % rank > 1 and self._by_field(node)

    def _by_field(self, node: Node) -> bool:
        """Takes apart a node that treats each place along the second axis alike, and alone."""
        built, (name, *others) = self._built, node.input
        if len(node.output) > 1 or not built.constants.issuperset(filter(None, others)):
            return False
        cells, result = self._cells_of(name), np.empty(built.row(node.output[0]), np.int64)
        scopes = np.bitwise_or.reduce(built.scopes_of(cells).reshape(len(cells), -1), axis=1)
        for scope, chosen in groups(scopes):
            part = nodes.renamed(node, str, [])
            part.input[0] = built.take(cells[chosen], scope)
            result[chosen] = built.piece(built.add(part, scope, result[chosen].shape))
        built.hold(node.output[0], result)
        return True

    def _pairs(self, node: Node) -> bool:
        """Takes apart the products of a row's vectors with a matrix, or with other vectors."""
        built, (left, right) = self._built, node.input
        if not built.has_cells(left) or len(built.row(left)) != 2:
            return False
        if right in built.constants:
            return len(self._facts[right].dims) == 2 and self._by_field(node)
        if not built.has_cells(right) or len(built.row(right)) != 2:
            return False
        a, b = self._cells_of(left), self._cells_of(right).T
        down, across = (np.bitwise_or.reduce(built.scopes_of(one), axis=1) for one in (a, b))
        result = np.empty((len(a), len(b)), np.int64)
        for first, rows in groups(down):
            for second, columns in groups(across):
                scope, turned = first | second, b[columns].T.shape
                other = built.take(b[columns], second)
                other = built.emit("Transpose", [other], second, turned, perm=[0, 2, 1])
                operands = [
                    built.broadcast(one, scope) for one in (built.take(a[rows], first), other)
                ]
                made = built.emit("MatMul", operands, scope, [int(rows.sum()), turned[1]])
                result[np.ix_(rows, columns)] = built.piece(made)
        built.hold(node.output[0], result)
        return True

    def _polynomials(self, node: Node) -> bool:
        built, (table, name), (output,) = self._built, node.input, node.output
        cells = self._cells_of(name)
        result = np.empty(built.row(output), np.int64).reshape(len(cells), -1)
        for scope, chosen in groups(built.scopes_of(cells)):
            inputs, which = [table, built.take(cells[chosen], scope)], np.flatnonzero(chosen)
            made = built.emit(
                POLYNOMIALS, inputs, scope, [result[chosen].size], which=which.tolist()
            )
            result[chosen] = built.piece(made).reshape(len(which), -1)
        built.hold(output, result.ravel())
        return True
