"""Neighbouring pieces of one tensor that are concatenated again are copied as one piece."""

import operator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from longtail.graph.nodes import add_call, argument, aten, calls, erase_unused, expression, value


class _Piece(NamedTuple):
    source: Node
    start: int
    end: int


def rewrite(graph: Graph) -> int:
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, dim = node.args[0], argument(node, 1, "dim", 0) % value(node).ndim
        runs = _runs(parts, dim)
        if len(runs) < len(parts):
            node.update_arg(0, [x if isinstance(x, Node) else _slice(node, dim, x) for x in runs])
            views = [x for x in parts if _piece(x, dim)]
            splits = [x.args[0] for x in views if calls(x, operator.getitem)]
            erase_unused(views + splits)
            count += 1
    return count


def _runs(parts: list[Node], dim: int) -> list[Node | _Piece]:
    runs: list[Node | _Piece] = []
    run = None
    for part in parts:
        piece = _piece(part, dim)
        if run and piece and (run.source, run.end) == (piece.source, piece.start):
            runs[-1] = run = run._replace(end=piece.end)
        else:
            runs.append(part)
            run = piece
    return runs


def _piece(node: Any, dim: int) -> _Piece | None:
    start: Any
    if calls(node, aten.slice.Tensor) and argument(node, 4, "step", 1) == 1:
        source, axis, start = node.args[0], argument(node, 1, "dim", 0), argument(node, 2, "start")
    elif calls(node, operator.getitem) and calls(
        split := node.args[0], aten.split.Tensor, aten.split_with_sizes.default
    ):
        source, axis = split.args[0], argument(split, 2, "dim", 0)
        start = sum(expression(x.shape[axis]) for x in value(split)[: node.args[1]])
    else:
        return None
    start, length = start or 0, expression(value(node).shape[axis])
    known = isinstance(start, int) and isinstance(length, int) and start >= 0
    return (
        _Piece(source, start, start + length) if known and axis % value(node).ndim == dim else None
    )


def _slice(before: Node, dim: int, piece: _Piece) -> Node:
    bounds = dim, piece.start, piece.end
    result = aten.slice.Tensor(value(piece.source), *bounds)
    return add_call(before, aten.slice.Tensor, (piece.source, *bounds), result)
