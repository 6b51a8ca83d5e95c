"""Runs a graph in stages: steps and polynomials in the core, the rest on ONNX Runtime."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from longtail._core import serving as core
from longtail.bundle.layout import Precision
from longtail.serving.dense import nodes
from longtail.serving.dense.nodes import Model, Node
from longtail.serving.feeding import Tensors
from longtail.serving.sessions import OnnxSession

STEP = "longtail.Step"
"""A `Step` of the core. It reads its input, weights and start, and its attributes are the rest."""
POLYNOMIALS = "longtail.Polynomials"
"""Reads a table of polynomials and numbers. With `which`, those are only some of its inputs."""
ROWS, ONE_ROW = "longtail.rows", "longtail.one"
"""Inputs of every program: the count of its rows, and that of a shared value's."""

Run = Callable[[Tensors], list[Any]]
_FLAGS = frozenset(["transposed", "relu", "squared", "swapped"])
_SMALL = 1024  # Elements of a weight that gains little from being packed.
_Kind = Literal["steps", "polynomials", "onnx"]
_KINDS: dict[str, _Kind] = {STEP: "steps", POLYNOMIALS: "polynomials"}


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

    def evaluator(self, constants: Sequence[str]) -> Callable[[Mapping[str, Any]], Tensors]:
        """Makes what works out some constants, other than weights, from a version's weights."""
        if not constants:
            return lambda _: {}
        own = nodes.needed(self.nodes, constants)
        inputs = dict.fromkeys(self.weights_of(own), nodes.FLOATS)
        file = nodes.write(self.header, own, inputs, constants, {})
        session = OnnxSession(file, constants, optimized=False)
        return lambda weights: dict(
            zip(constants, session.evaluate({name: weights[name] for name in inputs}), strict=True)
        )

    def weights_of(self, some: Iterable[Node]) -> list[str]:
        return sorted({name for node in some for name in nodes.reads(node)} & self.weights)


class Options(NamedTuple):
    threads: int = 1
    precision: Precision = "float32"


class Stage(NamedTuple):
    """Nodes that run in one call."""

    kind: _Kind
    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Program:
    """The stages that compute some of a graph's values. It suits any version of the weights."""

    def __init__(self, graph: Graph, outputs: Sequence[str], *, optimized: bool = True) -> None:
        graph = graph._replace(nodes=nodes.needed(graph.nodes, outputs))
        self._graph, self._outputs, self._optimized = graph, outputs, optimized
        constants, wanted = graph.constants(), set(outputs)
        varying = [node for node in graph.nodes if constants.isdisjoint(filter(None, node.output))]
        self.stages: list[Stage] = []
        for kind, own in reversed(
            list(_in_stages(varying, {*constants, *graph.inputs, ROWS, ONE_ROW}))
        ):
            read = {name for node in own for name in nodes.reads(node)}
            made = [name for node in own for name in node.output]
            if kind == "onnx":
                own = [*nodes.needed(graph.nodes, read & constants), *own]
            inputs = sorted(read.difference(made, constants))
            self.stages.insert(0, Stage(kind, own, inputs, [n for n in made if n in wanted]))
            wanted.update(inputs)
        self._counts_rows = not wanted.isdisjoint([ROWS, ONE_ROW])
        factors = {name for node in varying if node.op_type == STEP for name in nodes.reads(node)}
        self._factors = graph.evaluator(sorted(factors & constants - graph.weights))
        self._sessions: dict[int, tuple[bytes, OnnxSession]] = {}
        self._small: dict[str, bytes | None] = {}  # By weight, its value until that changes.

    def bind(self, weights: Mapping[str, Any], options: Options) -> Run:
        """Packs one version's weights, and returns what computes the outputs from the inputs."""
        factors = {**weights, **self._factors(weights)}
        types = {**self._graph.inputs, ROWS: nodes.INTEGERS, ONE_ROW: nodes.INTEGERS}
        calls: list[tuple[Run, Sequence[str]]] = []
        for number, stage in enumerate(self.stages):
            if stage.kind == "onnx":
                session, fed = self._session(number, types, weights, options.threads)
                types |= zip(stage.outputs, session.types, strict=True)
                call = _on_session(session, stage.inputs, fed)
            elif stage.kind == "steps":
                call = _in_core(stage, factors, options)
            else:
                call = _on_polynomials(stage, weights)
            calls.append((call, stage.outputs))
        outputs, counts_rows = self._outputs, self._counts_rows

        def run(inputs: Tensors) -> list[Any]:
            values = inputs.copy()
            if counts_rows:
                values[ROWS], values[ONE_ROW] = np.array([[max(map(len, inputs.values()))], [1]])
            for call, names in calls:
                values.update(zip(names, call(values), strict=True))
            return [values[name] for name in outputs]

        return run

    def _session(
        self, number: int, types: Mapping[str, str], weights: Mapping[str, Any], threads: int
    ) -> tuple[OnnxSession, Tensors]:
        """Gives a session, and the weights that it must be fed.

        Opening one holds up all other threads. So an unchanged one is kept, and small weights that
        have changed once become its inputs.
        """
        graph, stage = self._graph, self.stages[number]
        inputs = {name: types.get(name, nodes.FLOATS) for name in stage.inputs}
        own = {name: weights[name] for name in graph.weights_of(stage.nodes)}
        for name in (name for name in own if own[name].size <= _SMALL):
            if self._small.setdefault(name, value := own[name].tobytes()) != value:
                self._small[name] = None
        fed = {name: own.pop(name) for name in list(own) if self._small.get(name, b"") is None}
        inputs |= dict.fromkeys(fed, nodes.FLOATS)
        file = nodes.write(graph.header, stage.nodes, inputs, stage.outputs, own)
        last, digest = self._sessions.get(number), hashlib.sha256(file).digest()
        if last is None or last[0] != digest:
            session = OnnxSession(file, stage.outputs, threads, optimized=self._optimized)
            self._sessions[number] = last = digest, session
        return last[1], fed


def _in_stages(some: Sequence[Node], known: set[str]) -> Iterator[tuple[_Kind, list[Node]]]:
    """Groups nodes. The core's go as soon as they can, so that the others gather into few calls."""
    waiting = [(_KINDS.get(node.op_type, "onnx"), node, nodes.reads(node)) for node in some]
    while waiting:
        ready = {kind for kind, _, read in waiting if known.issuperset(read)}
        if not ready:
            raise ValueError(f"nothing computes what {waiting[0][1].output[0]!r} is made from")
        chosen, own, later = max(ready), [], []
        for kind, node, read in waiting:
            if kind == chosen and known.issuperset(read):
                known.update(node.output)
                own.append(node)
            else:
                later.append((kind, node, read))
        yield chosen, own
        waiting = later


def _on_session(session: OnnxSession, inputs: Sequence[str], fed: Tensors) -> Run:
    return lambda values: session.run({name: values[name] for name in inputs} | fed)


def _in_core(stage: Stage, factors: Tensors, options: Options) -> Run:
    inputs, threads, steps = stage.inputs, options.threads, []
    names = [*inputs, *(node.output[0] for node in stage.nodes)]
    numbers = {name: number for number, name in enumerate(names)}
    for node in stage.nodes:
        (x, weights, start), given = node.input, nodes.attributes(node)
        precision = core.Precision[options.precision if given.pop("rounds", 0) else "float32"]
        given |= {name: bool(given[name]) for name in _FLAGS.intersection(given)}
        given["function"] = core.Function(given["function"]) if "function" in given else None
        given["bias"] = np.ravel(factors[start]) if start in factors else None
        given["weights"] = factors.get(weights)
        steps.append(core.Step(numbers[x], numbers.get(start), precision=precision, **given))
    run = core.Steps(len(inputs), steps, [numbers[name] for name in stage.outputs]).run
    return lambda values: run([values[name] for name in inputs], threads)


def _on_polynomials(stage: Stage, weights: Mapping[str, Any]) -> Run:
    tables = [
        (weights[node.input[0]].only(nodes.attributes(node).get("which")), node.input[1])
        for node in stage.nodes
    ]
    return lambda values: [table.run({name: values[name]})[0] for table, name in tables]
