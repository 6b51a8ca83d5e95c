"""One version's dense networks, joined into one graph, and run as each kind of request needs."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from longtail.bundle.layout import Layout, NetworkSpec, Numbers, Vectors
from longtail.errors import LongtailWarning
from longtail.serving.dense import nodes
from longtail.serving.dense.facts import Fact, facts_of
from longtail.serving.dense.nodes import Model, Node
from longtail.serving.dense.program import POLYNOMIALS, Graph, Options, Run
from longtail.serving.dense.sharing import Programs, share
from longtail.serving.scopes import Sharing
from longtail.serving.sessions import Polynomials

_MOST_KINDS = 16  # Of request. Each has its own packed weights.


class Bound(NamedTuple):
    """`Programs` with one version's weights."""

    request: Run
    items: Run | None
    width: int


class Networks:
    """Any number of threads may share it.

    Args:
        files: One for each of the layout's networks.
        earlier: Another version with this layout and these threads. If only its weights differ,
            its programs are taken over, and those that it has run are made ready at once.
    """

    def __init__(
        self,
        layout: Layout,
        files: Sequence[bytes],
        threads: int = 1,
        earlier: "Networks | None" = None,
    ) -> None:
        self._options, self._weights = Options(threads, layout.dense), dict[str, Any]()
        pairs = enumerate(zip(layout.networks, files, strict=True))
        models = [self._read(number, network, file) for number, (network, file) in pairs]
        self._structure: list[bytes] = [model.SerializeToString() for model in models if model]
        self._programs: Callable[[Sharing], Programs]
        self._lock: threading.Lock
        if earlier and earlier._structure == self._structure:
            self._programs, self._lock = earlier._programs, earlier._lock
        else:
            graph = _joined(layout, models, frozenset(self._weights))
            make = partial(_programs, layout, graph, *facts_of(graph, layout, self._weights))
            self._programs, self._lock = lru_cache(_MOST_KINDS)(make), threading.Lock()
        self._bound: dict[Sharing, Bound] = {}
        self._used: set[Sharing] = set()
        for sharing in earlier._used.copy() if earlier else ():
            self._bind(sharing)

    def bound(self, sharing: Sharing) -> Bound:
        bound = self._bound.get(sharing) or self._bind(sharing)
        self._used.add(sharing)  # Only now, since every later version binds these.
        return bound

    def _bind(self, sharing: Sharing) -> Bound:
        with self._lock:
            if sharing not in self._bound:
                request, items, width = self._programs(sharing)
                weights, options = self._weights, self._options
                bound = Bound(
                    request.bind(weights, options),
                    items.bind(weights, options) if items else None,
                    width,
                )
                if len(self._bound) == _MOST_KINDS:
                    self._used.discard(oldest := next(iter(self._bound)))
                    del self._bound[oldest]
                self._bound[sharing] = bound
            return self._bound[sharing]

    def _read(self, number: int, network: NetworkSpec, file: bytes) -> Model | None:
        if network.kind == "polynomials":
            self._weights[f"{number}/"] = Polynomials(file, self._options.threads)
            return None
        model, weights = nodes.read(file)
        self._weights |= {f"{number}/{name}": array for name, array in weights.items()}
        return model


def _programs(
    layout: Layout, graph: Graph, facts: Mapping[str, Fact], trouble: str, sharing: Sharing
) -> Programs:
    if trouble and sharing.shared:
        message = f"the network runs in full for each row, since it cannot be divided: {trouble}"
        warnings.warn(message, LongtailWarning, stacklevel=2)
    make = partial(share, graph, facts, sharing.parts(layout), sharing.outputs)
    programs = make()
    calls = sum(stage.kind == "onnx" for stage in programs.request.stages)
    # For a single row, going back and forth to the core costs more than it gains.
    if calls > 1 and not sharing.shared and layout.dense == "float32":
        return make(in_core=False)
    return programs


def _joined(layout: Layout, models: Sequence[Model | None], weights: frozenset[str]) -> Graph:
    every: list[Node] = []
    for number, (network, model) in enumerate(zip(layout.networks, models, strict=True)):
        if model is None:
            every.append(nodes.make(POLYNOMIALS, [f"{number}/", *network.tensors], network.gives))
            continue
        public = {"", *network.tensors, *network.takes, *network.gives}

        def own(name: str, public: set[str] = public, number: int = number) -> str:
            return name if name in public else f"{number}/{name}"

        every += [
            nodes.make("Constant", [], [own(tensor.name)], value=tensor)
            for tensor in model.graph.initializer
            if own(tensor.name) not in weights
        ]
        every += [nodes.renamed(node, own, map(own, node.output)) for node in model.graph.node]
    inputs = {
        name: nodes.FLOATS if isinstance(tensor, Vectors | Numbers) else nodes.INTEGERS
        for name, tensor in layout.tensors.items()
    }
    return Graph(nodes.header_of(list(filter(None, models))), every, inputs, weights)
