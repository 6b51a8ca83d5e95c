"""Rewrites a linear layer as a sum with a term for each scope, and gives large ones to the core."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from longtail.serving.dense import nodes
from longtail.serving.dense.cells import Builder, Cells
from longtail.serving.dense.nodes import Node
from longtail.serving.dense.program import PRODUCT
from longtail.serving.scopes import Scope

_LARGE, _WIDE = 4096, 16  # The fewest weights and outputs of a layer that the core multiplies.
_ROUNDED = 32  # The fewest inputs for which fewer bits are faster.
_MOST_PIECES = 3  # Of one scope, to be read where they are.


class Products:
    """The rule for `Gemm` and `MatMul` with constant weights."""

    def __init__(
        self,
        built: Builder,
        cells_of: Callable[[str], Cells],
        kept: Sequence[Node],
        outputs: Sequence[str],
    ) -> None:
        self._built, self._cells_of = built, cells_of
        readers = defaultdict(list)
        for node in kept:
            for name in nodes.reads(node):
                readers[name].append(node)
        self._relus = {
            name: only.output[0]
            for name, (only, *others) in readers.items()
            if only.op_type == "Relu" and not others and name not in outputs
        }

    def add(self, node: Node) -> bool:
        """Adds a node to the new graph, unless it is not such a layer, or is best as it is."""
        if not self._is_layer(node):
            return False
        built, (x, weights, *bias), (output,) = self._built, node.input, node.output
        dims, transposed = built.facts[weights].dims, nodes.attribute(node, "transB", 0)
        width = dims[not transposed]
        large = math.prod(dims) >= _LARGE and width >= _WIDE
        flags = {"transposed": transposed, "keeps": 0}
        if built.facts[x].row != (dims[transposed],):
            return large and self._add_whole(node, flags | {"keeps": 1, "rounds": 1})
        cells = self._cells_of(x)
        if not large and not np.ptp(built.scopes_of(cells)):
            return False
        terms, totals = list(self._terms(cells)), dict[Scope, str]()
        scopes = {scope for scope, _ in terms}
        relu = large and output in self._relus and scopes != {Scope.SHARED, Scope.ITEM}
        for number, (scope, places) in enumerate(terms):
            if scope == Scope.ROW and scope not in totals and totals:
                totals = {scope: built.broadcast(self._sum(totals), scope)}
            start = totals.get(scope, "" if number else "".join(bias))
            part = weights
            if not np.array_equal(places, np.arange(len(cells))):
                part = built.emit(
                    "Gather", [weights, built.integers(places)], Scope.NONE, axis=transposed
                )
            inputs = [built.take(cells[places], scope, any_shape=large), part, start]
            if large:
                last = relu and number + 1 == len(terms)
                more = {"relu": int(last), "rounds": int(len(places) >= _ROUNDED)}
                totals[scope] = built.emit(PRODUCT, inputs, scope, [width], **flags, **more)
            else:
                totals[scope] = built.emit("Gemm", inputs, scope, [width], transB=transposed)
        built.hold(self._relus[output] if relu else output, built.piece(self._sum(totals)))
        return True

    def _is_layer(self, node: Node) -> bool:
        if node.op_type not in ("Gemm", "MatMul"):
            return False
        built, (x, weights, *bias) = self._built, node.input
        facts, transposed = built.facts, nodes.attribute(node, "transB", 0)
        usual = {"alpha": 1, "beta": 1, "transA": 0}
        return (
            x not in built.constants
            and facts[x].is_float
            and built.constants.issuperset([weights, *bias])
            and len(facts[weights].dims) == 2
            and 0 not in facts[weights].dims
            and all(facts[name].dims == (facts[weights].dims[not transposed],) for name in bias)
            and all(nodes.attribute(node, name, value) == value for name, value in usual.items())
        )

    def _terms(self, cells: Cells) -> Iterator[tuple[Scope, Cells]]:
        """Yields the inputs of each term, from the narrowest scope on."""
        scopes = self._built.scopes_of(cells)
        for scope in np.unique(scopes).tolist():
            places = np.flatnonzero(scopes == scope)
            groups = self._built.by_piece(cells[places])
            for group in groups if len(groups) <= _MOST_PIECES else [np.concatenate(groups)]:
                yield Scope(scope), places[group]

    def _sum(self, totals: dict[Scope, str]) -> str:
        first, *others = totals.values()
        return self._built.sum(first, *others) if others else first

    def _add_whole(self, node: Node, flags: dict[str, int]) -> bool:
        """Adds a layer on the last axis of a sequence or the like."""
        built, (x, weights, *bias), (output,) = self._built, node.input, node.output
        if x in built.cells and np.ptp(built.scopes_of(built.cells[x])):
            return False
        product = nodes.make(PRODUCT, [x, weights, "".join(bias)], [output], **flags)
        built.keep(product, built.scopes[x])
        return True
