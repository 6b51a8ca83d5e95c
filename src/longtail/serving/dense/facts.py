"""Finds out how each value of a graph is laid out, by running it on made-up rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.layout import Keys, Layout, Lengths, Vectors
from longtail.serving.dense import nodes
from longtail.serving.dense.program import Graph, Options, Program
from longtail.serving.feeding import Tensors, allocator

TRIED_ROWS = 3
_USUAL_LENGTH, _MOST_LENGTH = 101, 257
_UNFORESEEABLE = {"Compress", "If", "Loop", "NonZero", "Unique"}  # Values decide their shapes.


class Fact(NamedTuple):
    """What is known of a value. Of one with the defaults, nothing is.

    Attributes:
        dims: Its shape for `TRIED_ROWS` rows.
        axis: The one that has a place for each row, in which equal rows get equal values.
        row: The shape of each row, if it is float32, has rows first, and suits any sequences.
        integers: Its value for those rows, if it has integers that only sizes decide.
        crosses_rows: Whether it depends on something that is made from several rows.
    """

    dims: tuple[int, ...] = ()
    is_float: bool = False
    axis: int | None = None
    row: tuple[int, ...] | None = None
    integers: NDArray[np.int64] | None = None
    crosses_rows: bool = False


def facts_of(
    graph: Graph, layout: Layout, weights: Mapping[str, Any]
) -> tuple[dict[str, Fact], str]:
    """Describes every value; or if the graph will not show them, its inputs and the reason."""
    lengths = [
        getattr(layout.spec.features[feature], "max_length", None) or _USUAL_LENGTH
        for tensor in layout.tensors.values()
        if isinstance(tensor, Vectors) and tensor.length == "longest"
        for feature in tensor.features
    ]
    longest = min(max(lengths, default=1), _MOST_LENGTH)
    trials = [_made_up(layout, *size) for size in [(1, longest), (TRIED_ROWS, longest), (1, 1)]]
    names = [name for node in graph.nodes for name in node.output if name]
    constants, trouble = graph.constants(), ""
    try:
        fixed = graph.evaluator([name for name in names if name in constants])(weights)
        varying = [name for name in names if name not in constants]
        run = Program(graph, varying, optimized=False).bind(weights, Options())
        trials = [inputs | dict(zip(varying, run(inputs), strict=True)) for inputs in trials]
    except Exception as error:  # Such as for a type that NumPy lacks. A wrong graph fails later.
        fixed, trouble = {}, str(error) or repr(error)
    facts = {name: _constant(value) for name, value in {**weights, **fixed}.items()}
    facts |= {name: _varying(*(trial[name] for trial in trials)) for name in trials[0]}
    return _trusted(graph, facts, trials[0], trials[1]), trouble


def _trusted(
    graph: Graph, facts: dict[str, Fact], one: Tensors, several: Tensors
) -> dict[str, Fact]:
    """Drops what may hold only for the made-up rows, or for this version's weights."""
    constants = graph.constants()
    sizes, learned = set(constants), set(graph.weights)
    for node in graph.nodes:
        read, outputs = nodes.reads(node), [name for name in node.output if name]
        if node.op_type == "Shape" or sizes.issuperset(read):
            sizes.update(outputs)
        if node.op_type != "Shape" and not learned.isdisjoint(read):
            learned.update(outputs)
        for name in outputs:
            if name not in facts or (
                name not in constants
                and (
                    node.op_type in _UNFORESEEABLE
                    or any(facts[one].crosses_rows for one in read)
                    or (name not in sizes and not _grows(one[name], several[name]))
                )
            ):
                facts[name] = Fact(crosses_rows=True)
            elif name in learned or name not in sizes:
                facts[name] = facts[name]._replace(integers=None)
    return facts | {name: facts[name]._replace(integers=None) for name in graph.inputs}


def _made_up(layout: Layout, rows: int, longest: int) -> Tensors:
    """Makes equal rows, of values that any network takes."""
    made = {}
    for name, tensor in layout.tensors.items():
        row = allocator(tensor)(1, longest)
        if isinstance(tensor, Vectors):
            row[:] = np.random.default_rng(0).uniform(0.01, 0.1, row.shape)
        elif not isinstance(tensor, Keys):
            row[:] = isinstance(tensor, Lengths)
        made[name] = row.repeat(rows, 0)
    return made


def _constant(value: Any) -> Fact:
    if not isinstance(value, np.ndarray):
        return Fact()
    integers = value if value.dtype == np.int64 else None
    return Fact(value.shape, value.dtype == np.float32, integers=integers)


def _varying(one: Any, several: Any, short: Any) -> Fact:
    fact = _constant(several)
    if not isinstance(one, np.ndarray) or one.ndim != several.ndim:
        return fact
    axes = np.flatnonzero(np.not_equal(one.shape, several.shape)).tolist()
    if len(axes) != 1 or (one.shape[axes[0]], several.shape[axes[0]]) != (1, TRIED_ROWS):
        return fact
    if not np.allclose(one, several, 1e-3, 1e-5, equal_nan=True):
        return fact
    fixed = fact.is_float and axes == [0] and one.shape == short.shape
    return fact._replace(axis=axes[0], row=one.shape[1:] if fixed else None)


def _grows(one: Any, several: Any) -> bool:
    return not isinstance(one, np.ndarray) or bool(several.size == TRIED_ROWS * one.size)
