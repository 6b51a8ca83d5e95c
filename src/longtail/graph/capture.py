"""One graph from TorchDynamo: differentiated, fused, planned, and run."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from longtail.graph import fusions
from longtail.graph.arena import Pool, allocator
from longtail.graph.liveness import Liveness
from longtail.graph.nodes import drop_idle_views, outputs_of
from longtail.graph.program import Program
from longtail.torch_internals import (
    aot_autograd,
    backward_keeps_graph,
    default_partition,
    forward_metadata,
)


class Capture:
    """Compiles one graph for the CPU, runs it, and keeps what `explain` shows of it.

    Attributes:
        fused: how often each fusion was applied.
        programs: the forward one, then the backward one if gradients are wanted.
    """

    def __init__(self, static_alloc: bool, without: Collection[str]) -> None:
        self.fused: Counter[str] = Counter()
        self.programs: list[Program] = []
        self.pool: Pool | None = None
        self._static_alloc, self._without = static_alloc, without
        self._backward: GraphModule | None = None
        self._visible = 0  # How many of the forward's outputs are not there just for backward.
        self._in_arena: list[int] = []  # The backward's inputs that may lie in an arena.

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Compile a graph, as a backend of torch.compile does."""
        self.fused += fusions.apply(fusions.BEFORE_AUTOGRAD, module.graph, self._without)
        module.recompile()
        backend = aot_autograd(
            fw_compiler=self._compile_forward,
            bw_compiler=lambda *_: boxed(self._run_backward),
            partition_fn=self._partition,
            decompositions=fusions.decompositions(self._without),
        )
        return backend(module, inputs)

    def _partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        drop_idle_views(joint.graph)
        joint.recompile()
        forward, self._backward = default_partition(joint, inputs, **options)
        self._visible = options["num_fwd_outputs"]
        return forward, self._backward

    def _compile_forward(self, forward: GraphModule, _: Any) -> Callable[..., Any]:
        """Compile the forward and the backward together, since one memory plan covers both."""
        modules = [_copied(one) for one in (forward, self._backward) if one is not None]
        inputs = modules[1].graph.find_nodes(op="placeholder") if self._backward else []
        names = self._backward.graph.find_nodes(op="placeholder") if self._backward else []
        left = {
            x.name: place
            for place, x in enumerate(outputs_of(forward.graph))
            if isinstance(x, Node) and place >= self._visible
        }
        saved = {x: left[y.name] for x, y in zip(inputs, names, strict=True) if y.name in left}
        if self._backward is None:
            drop_idle_views(modules[0].graph)
        else:
            # A retained graph keeps its saved tensors intact, so torch need not refuse one.
            forward_metadata().bw_donated_idxs = []
        stages = fusions.AFTER_AUTOGRAD + (() if self._backward else fusions.FOR_INFERENCE)
        for module in modules:
            self.fused += fusions.apply(stages, module.graph, self._without)
        live = Liveness(modules[0].graph, modules[1].graph if self._backward else None, saved)
        self.programs = [Program(module, live.places) for module in modules]
        self.pool = Pool(live.buffers) if self._static_alloc else None
        self._allocate = allocator(live.buffers)
        self._in_arena = [i for i, x in enumerate(inputs) if live.is_in_arena(x)]
        self._backward = None
        return boxed(self._run_forward)

    def _run_forward(self, inputs: list[Any]) -> Any:
        return self.programs[0].run(self.pool.fresh() if self.pool else self._allocate, inputs)

    def _run_backward(self, inputs: list[Any]) -> Any:
        if self.pool is None:
            take = self._allocate
        elif backward_keeps_graph():
            take = self.pool.fresh()
        else:
            take = self.pool.after([inputs[i] for i in self._in_arena])
        return self.programs[1].run(take, inputs)


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Has torch pass the inputs as one list, which `run` may empty."""

    def call(inputs: list[Any]) -> Any:
        return run(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _copied(module: GraphModule) -> GraphModule:
    """Copy a module's graph, since torch keeps using the one that it gave."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)
