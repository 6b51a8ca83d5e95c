"""Gives the core the simple nodes that follow its own steps, so that there are fewer calls."""

from collections.abc import Iterator, Sequence

from longtail._core.serving import Function
from longtail.serving.dense import nodes
from longtail.serving.dense.cells import Builder
from longtail.serving.dense.facts import Fact
from longtail.serving.dense.nodes import Node
from longtail.serving.dense.products import is_layer
from longtail.serving.dense.program import STEP


def lowered(built: Builder) -> Iterator[Node]:
    """Yields the graph's nodes, with steps in place of those that read only steps' flat rows."""
    in_core = set[str]()
    for node in built.nodes:
        varying, made = set(nodes.reads(node)) - built.constants, [node]
        flat = all(_is_flat(built, name) for name in (*varying, *node.output))
        if varying and varying <= in_core and flat and len(node.output) == 1 and not node.domain:
            made = _as_steps(built, node) or made
        if made[-1].op_type == STEP:
            in_core.update(node.output)
        yield from made


def _is_flat(built: Builder, name: str) -> bool:
    row = built.facts.get(name, Fact()).row
    return row is not None and len(row) == 1 and row[0] > 0


def _as_steps(built: Builder, node: Node) -> list[Node]:
    op, (x, *others), given = node.op_type, node.input, nodes.attributes(node)
    (output,), facts = node.output, built.facts
    (width,) = built.row(output)
    if op in ("Gemm", "MatMul") and is_layer(built, node):
        inputs, transposed = [x, others[0], "".join(others[1:])], given.get("transB", 0)
        return [nodes.make(STEP, inputs, [output], width=width, transposed=transposed)]
    if op == "ReduceSum" and others and others[0] in built.constants:
        axes = facts[others[0]].integers
        if axes is not None and axes.ravel().tolist() in ([1], [-1]):
            return [nodes.make(STEP, [x, "", ""], [output], width=1, count=built.row(x)[0])]
    fixed = [facts[name] for name in node.input if name in built.constants]
    if not all(one.is_float and one.dims in ((), (1,), (width,), (1, width)) for one in fixed):
        return []
    if op in Function.__members__:
        swapped = x in built.constants
        return [_function(op, node.input[:: -1 if swapped else 1], output, width, swapped)]
    if op == "BatchNormalization" and len(fixed) == 4 and not given.get("training_mode"):
        return _normalization(node, width)
    return []


def _function(
    op: str, operands: Sequence[str], output: str, width: int, swapped: bool = False
) -> Node:
    inputs = [operands[0], "", "".join(operands[1:])]
    function = Function[op].value
    return nodes.make(STEP, inputs, [output], width=width, function=function, swapped=swapped)


def _normalization(node: Node, width: int) -> list[Node]:
    """(x - mean) * factor + bias, whose factor is worked out once for a version."""
    (x, scale, bias, mean, variance), (output,) = node.input, node.output
    parts = ("epsilon", "sum", "root", "factor", "centred", "scaled")
    epsilon, total, root, factor, centred, scaled = (f"{output}:{part}" for part in parts)
    return [
        nodes.make(
            "Constant", [], [epsilon], value_float=nodes.attributes(node).get("epsilon", 1e-5)
        ),
        nodes.make("Add", [variance, epsilon], [total]),
        nodes.make("Sqrt", [total], [root]),
        nodes.make("Div", [scale, root], [factor]),
        _function("Sub", [x, mean], centred, width),
        _function("Mul", [centred, factor], scaled, width),
        _function("Add", [scaled, bias], output, width),
    ]
