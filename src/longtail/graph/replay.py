"""One graph from TorchDynamo on a GPU: differentiated, and replayed at the shapes that recur."""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from longtail.graph.capture import boxed
from longtail.graph.cuda import Cuda
from longtail.graph.nodes import argument, aten, calls, outputs_of, value
from longtail.graph.recording import Recording
from longtail.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    aot_autograd,
    default_partition,
    forward_metadata,
    pytree,
)

_MOST = 8  # Recordings of one graph. Each has memory for all of its intermediates.
_WINDOW = 256  # One that this many calls have not used may make way for another.
_ATTENTION = aten._scaled_dot_product_efficient_attention.default
_LOCK = threading.RLock()  # Recordings share the state of torch's generator.


class Replay:
    """Compiles one graph for a GPU. Nothing is fused: a replay launches what a plain run would.

    Args:
        note: Takes the reason why a graph cannot be recorded.

    Attributes:
        players: the forward one, then the backward one once it has run.
    """

    def __init__(self, gpu: Cuda, note: Callable[[str], None]) -> None:
        self.players: list[Player] = []
        self._gpu, self._note = gpu, note
        self._visible: int | None = None  # How many results are not there just for backward.

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Compile a graph, as a backend of torch.compile does."""
        backend = aot_autograd(
            fw_compiler=self._compile_forward,
            bw_compiler=self._compile_backward,
            partition_fn=self._partition,
        )
        return backend(module, inputs)

    def _partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        self._visible = options["num_fwd_outputs"]
        return default_partition(joint, inputs, **options)

    def _compile_forward(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        if self._visible is not None:
            forward_metadata().bw_donated_idxs = []  # Backward overwrites nothing that was saved.
        weights = forward_metadata().static_input_indices
        return self._add(Player(module, self._gpu, self._note, weights, self._visible))

    def _compile_backward(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        return self._add(Player(module, self._gpu, self._note, forward=self.players[0]))

    def _add(self, player: "Player") -> Callable[..., Any]:
        self.players.append(player)
        return boxed(player)


class Player:
    """Runs a forward or a backward, and records it the second time that a layout occurs.

    Args:
        weights: The inputs that are parameters or buffers, which are used where they are.
        visible: How many results the caller may keep; by default all.
        forward: The forward of a backward, whose saved results are used where they are.

    Attributes:
        recordings: Each with the layout that it serves.
    """

    def __init__(
        self,
        module: GraphModule,
        gpu: Cuda,
        note: Callable[[str], None],
        weights: Collection[int] = (),
        visible: int | None = None,
        forward: "Player | None" = None,
    ) -> None:
        self.calls = self.replays = 0
        self.recordings: dict[Recording, Hashable] = {}
        self._resident: set[int] = set()  # Where its recordings leave what they save.
        self._module, self._gpu, self._note, self._forward = module, gpu, note, forward
        self._visible = len(outputs_of(module.graph)) if visible is None else visible
        self._fixed = {*weights, *_written(module)}
        self._by_key: dict[Hashable, list[Recording]] = {}
        self._seen: dict[Hashable, None] = {}
        self._can_record = True
        if reason := next(
            filter(None, (_obstacle(n, gpu.device) for n in module.graph.nodes)), None
        ):
            self._give_up(reason)

    def __call__(self, inputs: list[Any]) -> Any:
        self.calls += 1
        if self._can_record and (stream := self._gpu.stream()) is not None:
            fixed = self._fixed_among(inputs)
            key = (stream, torch.is_inference_mode_enabled(), _layout(inputs, fixed))
            with _LOCK:
                for recording in self._by_key.get(key, ()):
                    if recording.is_idle():
                        recording.last_call = self.calls
                        self.replays += 1
                        return recording(inputs)
                if self._follows_a_replay(inputs) and self._recurs(key) and self._make_room():
                    return self._record(key, inputs, fixed)
        return self._module.forward(*inputs)

    def _fixed_among(self, inputs: list[Any]) -> set[int]:
        if self._forward is None:
            return self._fixed
        known = self._forward._resident
        found = {i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.data_ptr() in known}
        return found | self._fixed

    def _follows_a_replay(self, inputs: list[Any]) -> bool:
        """Whether a backward's forward was replayed. If not, it would copy all that was saved."""
        if self._forward is None:
            return True
        addresses = {x.data_ptr() for x in inputs if isinstance(x, Tensor)}
        return any(one.lent <= addresses for one in self._forward.recordings)

    def _recurs(self, key: Hashable) -> bool:
        if key in self._seen:
            return True
        self._seen[key] = None
        if len(self._seen) > _WINDOW:
            del self._seen[next(iter(self._seen))]
        return False

    def _make_room(self) -> bool:
        if len(self.recordings) < _MOST:
            return True
        oldest = min(self.recordings, key=lambda one: one.last_call)
        if self.calls - oldest.last_call < _WINDOW:
            return False
        key = self.recordings.pop(oldest)
        self._by_key[key].remove(oldest)
        if not self._by_key[key]:
            del self._by_key[key]
        return True

    def _record(self, key: Hashable, inputs: list[Any], fixed: set[int]) -> Any:
        """Run this call plainly, which loads its kernels, and record it for the next."""
        run = self._module.forward
        results, waits = self._gpu.warm_up(lambda: run(*inputs))
        if waits:
            self._give_up("an operation waits for the GPU")
            return results
        try:
            recording = Recording(run, inputs, fixed, self._visible, self._gpu.record)
        except torch.OutOfMemoryError:
            self._give_up("the GPU has no room for it")
            return results
        recording.last_call = self.calls
        self.recordings[recording] = key
        self._by_key.setdefault(key, []).append(recording)
        self._resident = set().union(*(one.lent | one.passed for one in self.recordings))
        return results

    def _give_up(self, reason: str) -> None:
        self._can_record = False
        self.recordings, self._by_key, self._resident = {}, {}, set()
        self._note(f"a graph cannot be replayed, since {reason}")


def _layout(inputs: list[Any], fixed: set[int]) -> Hashable:
    return tuple(
        (i in fixed and x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x
        for i, x in enumerate(inputs)
    )


def _written(module: GraphModule) -> list[int]:
    """The inputs that the graph changes, as batch norm does its statistics."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [
        i
        for i, x in enumerate(inputs)
        if any(calls(user, aten.copy_.default) and user.args[0] is x for user in x.users)
    ]


def _obstacle(node: Node, device: torch.device) -> str | None:
    """Why no recording can hold this node."""
    target = node.target
    if isinstance(target, HigherOrderOperator) or (
        isinstance(target, OpOverload) and target.namespace not in ("aten", "prims")
    ):
        return f"{target} may do more than launch kernels"
    if node.meta.get("unbacked_bindings"):
        return f"{target} reads values on the host"
    if calls(node, _ATTENTION) and argument(node, 5, "dropout_p"):
        # Its seed would be on the GPU, and a backward that ran plainly would read it as the host's.
        return "this attention kernel keeps its dropout's seed on the host"
    if node.op == "output":
        return None
    constant = node.op == "get_attr" or calls(
        node, aten.scalar_tensor.default, aten.lift_fresh_copy.default
    )
    for x in pytree.tree_leaves(value(node)):
        if isinstance(x, Tensor) and x.layout != torch.strided:
            return f"{node.name} is sparse"
        if isinstance(x, Tensor) and x.device != device and (x.ndim or not constant):
            return f"it has tensors on both {device} and {x.device}"
    return None
