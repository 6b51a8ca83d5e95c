"""Runs a graph in steps: large products and polynomials in the core, the rest on ONNX Runtime."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from longtail._core import serving as core
from longtail.bundle.layout import Precision
from longtail.serving.dense import nodes
from longtail.serving.dense.nodes import Model, Node
from longtail.serving.feeding import Tensors
from longtail.serving.sessions import OnnxSession

PRODUCT = "longtail.Product"
"""a b + start, for a constant b. Each row of `a` is flattened, unless it `keeps` its axes."""
POLYNOMIALS = "longtail.Polynomials"
"""Polynomials, or `which` of them, on the numbers that it reads second."""
ROWS = "longtail.rows"
"""An input of every program, with the count of its rows."""

_Step = Callable[[Tensors], None]


class Graph(NamedTuple):
    """Nodes in running order, with the types of their inputs and the names of their weights."""

    header: Model
    nodes: Sequence[Node]
    inputs: Mapping[str, str]
    weights: frozenset[str]

    def constants(self) -> set[str]:
        """Finds the values that are the same for all requests."""
        found = set(self.weights)
        for node in self.nodes:
            if found.issuperset(nodes.reads(node)):
                found.update(node.output)
        return found


class Options(NamedTuple):
    threads: int = 1
    precision: Precision = "float32"


class _Segment(NamedTuple):
    """Nodes that ONNX Runtime runs in one call."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    weights: Sequence[str]
    outputs: Sequence[str]


class Program:
    """The steps that compute some of a graph's values. It suits any version of the weights."""

    def __init__(self, graph: Graph, outputs: Sequence[str], *, optimized: bool = True) -> None:
        self._graph, self._outputs, self._optimized = graph, outputs, optimized
        self._constants = constants = graph.constants()
        kept = nodes.needed(graph.nodes, outputs)
        self._constant_nodes = [node for node in kept if node.output[0] in constants]
        varying = [node for node in kept if node.output[0] not in constants]
        steps = list(_in_steps(varying, {*constants, *graph.inputs, ROWS}))
        wanted, self._steps = set(outputs), list[Node | _Segment]()
        for step in reversed(steps):
            self._steps.insert(0, self._segment(step, wanted) if isinstance(step, list) else step)
            wanted.update(*map(nodes.reads, step if isinstance(step, list) else [step]))
        self._counts_rows = ROWS in wanted
        uses = Counter(
            [*outputs, *(name for node in kept for name in (*nodes.reads(node), *node.input[:2]))]
        )
        self._spare = {n.output[0] for n in kept if n.op_type == PRODUCT and uses[n.output[0]] == 1}
        factors = (name for node in kept if node.op_type == PRODUCT for name in node.input)
        self._factors = [name for name in dict.fromkeys(factors) if name in constants]
        self._prepare = self._preparation([n for n in self._factors if n not in graph.weights])
        self._sessions: dict[int, tuple[bytes, OnnxSession]] = {}

    def bind(self, weights: Mapping[str, Any], options: Options) -> Callable[[Tensors], list[Any]]:
        """Packs one version's weights, and returns what computes the outputs from the inputs."""
        factors = {**weights, **self._prepare(weights)}
        types = {**self._graph.inputs, ROWS: nodes.INTEGERS}
        steps: list[_Step] = []
        for number, step in enumerate(self._steps):
            if isinstance(step, _Segment):
                session = self._session(number, step, types, weights, options.threads)
                types |= zip(step.outputs, session.types, strict=True)
                steps.append(_segment_step(session, step.inputs, step.outputs))
            elif step.op_type == PRODUCT:
                steps.append(_product_step(step, factors, self._spare, options))
            else:
                steps.append(_polynomials_step(step, weights))
        outputs, counts_rows = self._outputs, self._counts_rows

        def run(inputs: Tensors) -> list[Any]:
            values = inputs.copy()
            if counts_rows:
                values[ROWS] = np.array([max(map(len, inputs.values()))])
            for step in steps:
                step(values)
            return [values[name] for name in outputs]

        return run

    def _segment(self, own: Sequence[Node], wanted: set[str]) -> _Segment:
        read = {name for node in own for name in nodes.reads(node)}
        every = [*nodes.needed(self._constant_nodes, read), *own]
        made = [name for node in own for name in node.output]
        inputs = sorted(read.difference(made, self._constants))
        return _Segment(every, inputs, self._weights_of(every), [n for n in made if n in wanted])

    def _weights_of(self, some: Iterable[Node]) -> list[str]:
        return sorted({name for node in some for name in nodes.reads(node)} & self._graph.weights)

    def _preparation(self, names: Sequence[str]) -> Callable[[Mapping[str, Any]], Tensors]:
        """Makes what works out some constants from a version's weights."""
        if not names:
            return lambda _: {}
        own = nodes.needed(self._constant_nodes, names)
        inputs = dict.fromkeys(self._weights_of(own), nodes.FLOATS)
        session = OnnxSession(nodes.write(self._graph.header, own, inputs, names, {}), names)
        return lambda weights: dict(
            zip(names, session.evaluate({name: weights[name] for name in inputs}), strict=True)
        )

    def _session(
        self,
        number: int,
        segment: _Segment,
        types: Mapping[str, str],
        weights: Mapping[str, Any],
        threads: int,
    ) -> OnnxSession:
        """Opening one holds up all other threads, so an unchanged one is kept."""
        inputs = {name: types.get(name, nodes.FLOATS) for name in segment.inputs}
        own = {name: weights[name] for name in segment.weights}
        file = nodes.write(self._graph.header, segment.nodes, inputs, segment.outputs, own)
        last = self._sessions.get(number)
        if last is None or last[0] != file:
            session = OnnxSession(file, segment.outputs, threads, optimized=self._optimized)
            self._sessions[number] = last = file, session
        return last[1]


def _in_steps(waiting: Sequence[Node], known: set[str]) -> Iterator[Node | list[Node]]:
    """Yields each of the core's nodes as soon as it can run, and lists of the others between."""
    reads = {id(node): nodes.reads(node) for node in waiting}

    def ready(*, in_core: bool) -> Iterator[Node]:
        for node in waiting:
            if (node.op_type in (PRODUCT, POLYNOMIALS)) == in_core and known.issuperset(
                reads[id(node)]
            ):
                known.update(node.output)
                del reads[id(node)]
                yield node

    while waiting:
        own = list(ready(in_core=True))
        yield from own or [list(ready(in_core=False))]
        if len(reads) == len(waiting):
            raise ValueError(f"nothing computes what {waiting[0].output[0]!r} is made from")
        waiting = [node for node in waiting if id(node) in reads]


def _segment_step(session: OnnxSession, inputs: Sequence[str], outputs: Sequence[str]) -> _Step:
    def step(values: Tensors) -> None:
        values.update(zip(outputs, session.run({n: values[n] for n in inputs}), strict=True))

    return step


def _product_step(node: Node, factors: Tensors, spare: set[str], options: Options) -> _Step:
    (a, b, start), (result,) = node.input, node.output
    transposed, relu, keeps, rounds = (
        bool(nodes.attribute(node, name)) for name in ("transposed", "relu", "keeps", "rounds")
    )
    precision = core.Precision[options.precision if rounds else "float32"]
    multiply, threads = core.Weights(factors[b], transposed, precision).multiply, options.threads
    width, bias = factors[b].shape[not transposed], factors.get(start)
    overwrites = start in spare  # Nothing else reads it.

    def step(values: Tensors) -> None:
        x, first = values[a], values.get(start, bias)
        shape = (*x.shape[:-1], width) if keeps else (len(x), width)
        reusable = overwrites and first is not None and first.shape == shape
        values[result] = out = first if reusable else np.empty(shape, np.float32)
        multiply(x, first, relu, out, threads)

    return step


def _polynomials_step(node: Node, weights: Mapping[str, Any]) -> _Step:
    (table, numbers), (result,) = node.input, node.output
    polynomials = weights[table].only(nodes.attribute(node, "which"))

    def step(values: Tensors) -> None:
        (values[result],) = polynomials.run({numbers: values[numbers]})

    return step
