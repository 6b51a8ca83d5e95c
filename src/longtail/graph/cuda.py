"""What replaying asks of CUDA."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from longtail.errors import StateError
from longtail.torch_internals import clear_cublas_workspaces, current_cuda_stream


class Cuda:
    """One GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    def stream(self) -> int | None:
        """The current one, or None while it records a graph of the caller's own."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return current_cuda_stream(self.device)

    def rehearse(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Its results, and whether it waited for the GPU, which no recording may do."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # That this mode is a prototype.
            torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            results, messages = overheard(run)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return results, any("called a synchronizing" in message for message in messages)

    def record(self, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """As `recording.Record`. This thread must just have rehearsed `run`."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), _apart(), torch.cuda.stream(_aside(self.device)):
            with torch.inference_mode(False):  # It makes tensors that all graphs write to.
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                results = run()
            finally:
                _finish(graph)
        return results, graph.replay


def overheard(run: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Its results, and the warnings of torch's operators, which are then not shown."""
    results = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        _Relay.apply(lambda: results.append(run()))  # type: ignore[no-untyped-call]
    return results[0], [str(one.message) for one in caught]


class _Relay(torch.autograd.Function):
    """`torch.ops` prints its warnings, unless it runs within a call that hands them to Python."""

    @staticmethod
    def forward(_: Any, run: Callable[[], None]) -> None:
        run()


@contextmanager
def _apart() -> Iterator[None]:
    """Lets a recording share nothing with the work and the graphs around it.

    cuBLAS's scratch memory must be its own, or it would be freed along with another graph.
    """
    collects = gc.isenabled()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # While it records, it cannot free memory to make room.
    clear_cublas_workspaces()
    gc.disable()  # To destroy another graph meanwhile would spoil this one.
    try:
        yield
    finally:
        if collects:
            gc.enable()
        clear_cublas_workspaces()
    torch.cuda.synchronize()


@functools.cache
def _aside(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot record on the default stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _finish(graph: torch.cuda.CUDAGraph) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    except RuntimeError as error:
        raise StateError(
            "lt.compile met an operation that a CUDA graph cannot hold, and torch does not recover "
            "from that; start again with static_alloc=False, or with the operation in a function "
            "marked @torch.compiler.disable"
        ) from error
