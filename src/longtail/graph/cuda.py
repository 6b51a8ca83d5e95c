"""The CUDA calls that record a function as a CUDA graph."""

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
        """Return the current stream, or None while the caller records a graph of its own."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return current_cuda_stream(self.device)

    def warm_up(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Call `run`, and tell whether it waited for the GPU, which no recording may do."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # That this mode is a prototype.
            torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            results, messages = capture_warnings(run)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return results, any("called a synchronizing" in message for message in messages)

    def record(self, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Record `run`, as a `recording.Record`. This thread must just have warmed it up."""
        graph = torch.cuda.CUDAGraph()
        device = self.device
        with torch.cuda.device(device), _isolated(), torch.cuda.stream(_side_stream(device)):
            with torch.inference_mode(False):  # It makes tensors that all graphs write to.
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                results = run()
            finally:
                _finish(graph)
        return results, graph.replay


def capture_warnings(run: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Call `run`, and return its results and the warnings of torch's operators, unshown."""
    results = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        _WarningScope.apply(lambda: results.append(run()))  # type: ignore[no-untyped-call]
    return results[0], [str(one.message) for one in caught]


class _WarningScope(torch.autograd.Function):
    """`torch.ops` prints its warnings, unless it runs within a call that hands them to Python."""

    @staticmethod
    def forward(_: Any, run: Callable[[], None]) -> None:
        run()


@contextmanager
def _isolated() -> Iterator[None]:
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
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream to record on, since CUDA cannot record on the default one."""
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
