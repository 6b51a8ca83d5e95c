"""Rewrites linear layers and sums with a term for each scope, and gives large ones to the core."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from longtail.serving.dense import nodes
from longtail.serving.dense.cells import Builder, Cells, groups
from longtail.serving.dense.facts import Fact
from longtail.serving.dense.nodes import Node
from longtail.serving.dense.program import STEP
from longtail.serving.scopes import Scope

_LARGE, _WIDE = 4096, 16  # The fewest weights and outputs of a layer that the core multiplies.
_ROUNDED = 32  # The fewest inputs for which fewer bits are faster.
_MOST_PIECES = 3  # Of one scope, to be read where they are.


class Products:
    """The rules for nodes that add up a row's numbers. Each tells whether it has added its node.

    Args:
        in_core: Whether to use the core at all.
    """

    def __init__(
        self,
        built: Builder,
        cells_of: Callable[[str], Cells],
        kept: Sequence[Node],
        outputs: Sequence[str],
        in_core: bool,
    ) -> None:
        self._built, self._cells_of, self._in_core = built, cells_of, in_core
        readers = defaultdict(list)
        for node in kept:
            for name in nodes.reads(node):
                readers[name].append(node)
        self._relus = {
            name: only.output[0]
            for name, (only, *others) in readers.items()
            if only.op_type == "Relu" and not others and name not in outputs
        }
        self._roots = {
            node.output[0]: node.input[0]
            for node in kept
            if node.op_type == "Mul" and node.input[0] == node.input[1]
        }

    def layer(self, node: Node) -> bool:
        """For `Gemm` and `MatMul` with constant weights."""
        if not is_layer(self._built, node):
            return False
        built, (x, weights, *bias), (output,) = self._built, node.input, node.output
        dims, transposed = built.facts[weights].dims, nodes.attributes(node).get("transB", 0)
        width = dims[not transposed]
        large = self._in_core and math.prod(dims) >= _LARGE and width >= _WIDE
        if built.facts[x].row != (dims[transposed],):
            return self._on_joined(node) or (large and self._on_last_axis(node, width, transposed))
        cells = self._cells_of(x)
        if not large and not np.ptp(built.scopes_of(cells)):
            return False

        def term(scope: Scope, places: Cells, start: str, relu: bool) -> str:
            part, taken = weights, built.take(cells[places], scope, any_shape=large)
            if not np.array_equal(places, np.arange(len(cells))):
                chosen = [weights, built.integers(places)]
                part = built.emit("Gather", chosen, Scope.NONE, axis=transposed)
            if not large:
                return built.emit("Gemm", [taken, part, start], scope, [width], transB=transposed)
            given = {"rounds": len(places) >= _ROUNDED, "dim": built.dims.get(taken, 0)}
            return self._step(
                [taken, part, start], scope, width, relu, transposed=transposed, **given
            )

        relu = large and output in self._relus
        total = self._total(list(self._terms(cells)), term, "".join(bias), relu)
        built.hold(self._relus[output] if relu else output, built.piece(total))
        return True

    def sum(self, node: Node) -> bool:
        """For `ReduceSum` and `ReduceMean` over the second axis, along which the scopes lie."""
        built, name, (output,) = self._built, node.input[0], node.output
        axes = built.facts[node.input[1]].integers if len(node.input) > 1 else None
        if axes is None or not (built.has_cells(name) and built.has_cells(output)):
            return False
        cells, row = self._cells_of(name), built.row(output)
        axes, scopes = axes % (cells.ndim + 1), built.scopes_of(cells).reshape(len(cells), -1)
        if 1 not in axes or np.ptp(scopes, axis=1).any():
            return False
        parts, root = groups(scopes[:, 0]), self._cells_of(self._roots.get(name, name))
        fed = (built.take(root[chosen], scope, any_shape=True) for scope, chosen in parts)
        in_core = self._in_core and axes.size == 1 and built.inputs.issuperset(fed)
        if not in_core and len(parts) == 1:
            return False

        def term(scope: Scope, chosen: Cells, start: str, _: bool) -> str:
            if in_core:
                given = {"count": int(chosen.sum()), "squared": name in self._roots}
                taken = built.take(root[chosen], scope, any_shape=True)
                return self._step([taken, "", start], scope, math.prod(row), False, **given)
            inputs = [built.take(cells[chosen], scope), node.input[1]]
            kept = nodes.attributes(node).get("keepdims", 1)
            made = built.flat(built.emit("ReduceSum", inputs, scope, row, keepdims=kept))
            return self._added(start, made) if start else made

        total = self._total(parts, term, "", False)
        if node.op_type == "ReduceMean":
            count = built.emit("Constant", [], Scope.NONE, value_float=cells.size / math.prod(row))
            total = built.emit("Div", [total, count], built.scopes[total], built.row(total))
        built.hold(output, built.piece(total).reshape(row))
        return True

    def _total(
        self,
        terms: Sequence[tuple[Scope, Cells]],
        term: Callable[[Scope, Cells, str, bool], str],
        bias: str,
        relu: bool,
    ) -> str:
        """Adds up terms, each of which starts from those before it that its scope can see."""
        totals = dict[Scope, str]()
        apart = {scope for scope, _ in terms} == {Scope.SHARED, Scope.ITEM}
        for number, (scope, places) in enumerate(terms):
            if scope == Scope.ROW and totals and scope not in totals:
                totals = {scope: self._built.broadcast(reduce(self._added, totals.values()), scope)}
            last = number + 1 == len(terms) and not apart
            totals[scope] = term(
                scope, places, totals.get(scope, "" if number else bias), relu and last
            )
        first, *others = totals.values()
        return self._added(first, others[0], relu) if others else first

    def _added(self, first: str, second: str, relu: bool = False) -> str:
        built = self._built
        scope, (width,) = built.scopes[first] | built.scopes[second], built.row(first)
        operands = [built.broadcast(one, scope) for one in (first, second)]
        if built.scopes[second] == Scope.ITEM:
            return self._step([operands[1], "", operands[0]], scope, width, relu)
        return built.emit("Add", operands, scope, [width])

    def _step(self, inputs: list[str], scope: Scope, width: int, relu: bool, **given: int) -> str:
        return self._built.emit(STEP, inputs, scope, [width], width=width, relu=relu, **given)

    def _terms(self, cells: Cells) -> Iterator[tuple[Scope, Cells]]:
        """Yields the inputs of each of a layer's terms, from the narrowest scope on."""
        for scope, chosen in groups(self._built.scopes_of(cells)):
            places, pieces = np.flatnonzero(chosen), self._built.by_piece(cells[chosen])
            for piece in pieces if len(pieces) <= _MOST_PIECES else [np.concatenate(pieces)]:
                yield scope, places[piece]

    def _on_joined(self, node: Node) -> bool:
        """Adds a layer on sequences that are joined side by side, if some of them are shared."""
        built, (x, weights, *_), (output,) = self._built, node.input, node.output
        join, fact = built.producers.get(x), built.facts[x]
        if node.op_type != "MatMul" or not join or join.op_type != "Concat" or fact.axis != 0:
            return False
        shared = np.array([built.scopes[name] == Scope.SHARED for name in join.input])
        last = nodes.attributes(join)["axis"] in (-1, len(fact.dims) - 1)
        if not last or shared.all() or not shared.any():
            return False
        places = shared.repeat([built.facts[name].dims[-1] for name in join.input])
        for mine, scope in ((True, Scope.SHARED), (False, Scope.ROW)):
            part, term = f"{output}:{mine}:input", f"{output}:{mine}"
            rows = np.flatnonzero(places == mine)
            own = built.emit("Gather", [weights, built.integers(rows)], Scope.NONE)
            built.facts[own] = Fact((len(rows), built.facts[weights].dims[1]))
            built.facts[part] = Fact((*fact.dims[:-1], len(rows)), is_float=True, axis=0)
            built.facts[term] = built.facts[output]
            names = [name for name, one in zip(join.input, shared, strict=True) if one == mine]
            built.keep(nodes.make("Concat", names, [part], axis=-1), scope)
            if not self.layer(product := nodes.make("MatMul", [part, own], [term])):
                built.keep(product, scope)
        built.keep(nodes.make("Add", [f"{output}:True", f"{output}:False"], [output]), Scope.ROW)
        return True

    def _on_last_axis(self, node: Node, width: int, transposed: int) -> bool:
        """Adds a layer on each position of a sequence or the like."""
        built, (x, weights, *bias), (output,) = self._built, node.input, node.output
        if built.is_divided(x):
            return False
        flat, outer, shape = (f"{output}:{part}" for part in ("flat", "outer", "shape"))
        given = {"width": width, "transposed": transposed, "rounds": 1}
        added = [
            nodes.make(STEP, [x, weights, "".join(bias)], [flat], **given),
            nodes.make("Shape", [x], [outer], end=-1),
            nodes.make("Concat", [outer, built.integers(width)], [shape], axis=0),
            nodes.make("Reshape", [flat, shape], [output], allowzero=1),
        ]
        built.facts |= dict.fromkeys((flat, outer, shape), Fact())
        for one in added:
            built.keep(one, built.scopes[x])
        return True


def is_layer(built: Builder, node: Node) -> bool:
    """Whether a `Gemm` or a `MatMul` is a plain linear layer, with constant weights."""
    (x, weights, *bias), given = node.input, nodes.attributes(node)
    facts, dims = built.facts, built.facts[weights].dims
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    return (
        facts[x].is_float
        and built.constants.issuperset([weights, *bias])
        and len(dims) == 2
        and 0 not in dims
        and all(facts[name].dims == (dims[not given.get("transB")],) for name in bias)
        and all(given.get(name, value) == value for name, value in usual.items())
    )
