"""The torch.compile backend of one module."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from longtail.errors import LongtailWarning
from longtail.graph.capture import Capture
from longtail.graph.cuda import Cuda
from longtail.graph.replay import Replay
from longtail.torch_internals import dynamo


class CompilerBackend:
    """Compiles each graph for its device, and keeps the record that `explain` prints.

    Attributes:
        captures: the graphs that run on the CPU.
        replays: those that a GPU replays.
        others: how many run anywhere but on the CPU.
        eager: why each part that runs eagerly does so.
        unreported: those of the reasons that no warning has given yet.
    """

    __name__ = "longtail"

    def __init__(self, owner: str, static_alloc: bool, without: Collection[str]) -> None:
        self.captures: list[Capture] = []
        self.replays: list[Replay] = []
        self.others = 0
        self.eager: list[str] = []
        self.unreported: list[str] = []
        self._owner, self._static_alloc, self._without = owner, static_alloc, without

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._note_break(getattr(module, "compile_subgraph_reason", None))
        try:
            device = _device_of(module, inputs)
            return self._on_gpu(module, inputs, device) if device else self._on_cpu(module, inputs)
        except dynamo().exc.RestartAnalysis:  # How torch asks for the capture to begin again.
            raise
        except Exception as error:
            self.note(f"a graph could not be compiled ({type(error).__name__}: {summary(error)})")
            return module.forward

    def note(self, reason: str) -> None:
        """Record why something runs eagerly."""
        if reason not in self.eager:
            self.eager.append(reason)
            self.unreported.append(reason)

    def warn(self) -> None:
        """Warn of what has been noted since the last time. Never call it during a capture."""
        reasons, self.unreported = self.unreported, []
        if reasons:
            message = f"lt.compile runs part of {self._owner} eagerly: {'; '.join(reasons)}"
            warnings.warn(message, LongtailWarning, stacklevel=5)

    def _on_cpu(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        capture = Capture(self._static_alloc, self._without)
        function = capture.compile(module, inputs)
        self.captures.append(capture)
        return function

    def _on_gpu(
        self, module: GraphModule, inputs: Sequence[Any], device: torch.device
    ) -> Callable[..., Any]:
        self.others += 1
        if not Cuda.serves(device):
            self.note(f"graphs on {device.type} are neither fused nor replayed")
            return module.forward
        if not self._static_alloc:
            return module.forward
        replay = Replay(Cuda(device), self.note)
        function = replay.compile(module, inputs)
        self.replays.append(replay)
        return function

    def _note_break(self, cause: Any) -> None:
        """Record a graph break, unless it is at a call that is marked as eager, as lookups are."""
        if cause is None or not cause.graph_break or "compiler.disable" in cause.reason:
            return
        frame = cause.user_stack[-1] if cause.user_stack else None
        place = f"{frame.filename}:{frame.lineno}" if frame else "its forward"
        self.note(f"the capture stops at {place} ({summary(cause.reason)})")


def _device_of(module: GraphModule, inputs: Sequence[Any]) -> torch.device | None:
    """Find the first device but the CPU among the inputs and the graph's results."""
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    return next((x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu), None)


def summary(cause: object) -> str:
    return str(cause).strip().partition("\n")[0]
