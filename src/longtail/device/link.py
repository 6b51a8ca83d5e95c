"""The way to one device and back: pinned buffers, and a stream of their own for large copies."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from longtail import _core
from longtail.errors import StateError
from longtail.torch_internals import current_cuda_stream

_LARGE = 1 << 18  # Words. A smaller copy is over sooner than a change of stream.
_NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")


class Download:
    """A copy to the host that may still be under way."""

    def __init__(self, target: Tensor, done: "torch.cuda.Event | None") -> None:
        self._target, self._done = target, done

    def result(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
            self._done = None
        return self._target


class DeviceLink:
    """Triton's interpreter has the CPU for its device. Then all copies are plain ones.

    Attributes:
        alarm: on the host, where kernels write it directly. It has the number, from `passes`, of
            the last backward pass whose sums were too large, or no numbers.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cuda, self._process = device, device.type == "cuda", os.getpid()
        self.has_many_streams = False
        self.alarm, self.passes = self.pinned(1, torch.int64).zero_(), itertools.count(1)
        if self._is_cuda:
            self._stream = torch.cuda.current_stream(device)
            self._copies = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def using(self) -> Iterator[None]:
        """Makes the device current, and puts what follows after all of our earlier work on it."""
        if os.getpid() != self._process:
            raise StateError(
                "a forked process cannot reach the rows that its parent has on the GPU; start it "
                "with 'spawn', or call model.cpu() before the fork"
            )
        if not self._is_cuda:
            yield
            return
        with torch.cuda.device(self.device.index):
            if torch.cuda.is_current_stream_capturing():
                raise StateError(
                    "a CUDA graph cannot hold a table's lookup or step, since the host finds the "
                    "rows; capture only the dense network"
                )
            if current_cuda_stream(self.device) != self._stream.cuda_stream:
                stream = torch.cuda.current_stream(self.device)
                stream.wait_stream(self._stream)
                self._stream, self.has_many_streams = stream, True
            yield

    def claim(self, tensor: Tensor) -> None:
        """Keeps memory from another stream from being reused before this one is done with it."""
        if self.has_many_streams:
            tensor.record_stream(self._stream)

    def empty(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def pinned(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """torch caches these, and reuses none until the copies that it takes part in are over."""
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self._is_cuda)

    def landing(self, words: int) -> Tensor:
        """Room for `upload`."""
        if not self._is_aside(words):
            return self.empty(words, torch.int32)
        with torch.cuda.stream(self._copies):
            target = self.empty(words, torch.int32)
        target.record_stream(self._stream)
        return target

    def upload(self, source: Tensor, target: Tensor) -> None:
        """A large copy starts at once, beside the kernels that are queued already."""
        if not self._is_aside(len(source)):
            target.copy_(source, non_blocking=True)
            return
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        self._stream.wait_stream(self._copies)

    def download(self, source: Tensor, target: Tensor) -> Download:
        """A large copy runs beside the kernels that are queued after it."""
        if not self._is_cuda:
            return Download(target.copy_(source), None)
        stream = self._copies if self._is_aside(len(source)) else self._stream
        if stream is self._copies:
            stream.wait_stream(self._stream)
            source.record_stream(stream)
        with torch.cuda.stream(stream) if stream is self._copies else nullcontext():
            target.copy_(source, non_blocking=True)
        return Download(target, stream.record_event())

    def mark(self) -> Download:
        """A download of nothing, which is over when the kernels that are queued are."""
        return Download(_NOTHING, self._stream.record_event() if self._is_cuda else None)

    def _is_aside(self, words: int) -> bool:
        return self._is_cuda and words >= _LARGE


@functools.cache
def link_to(device: torch.device) -> DeviceLink:
    return DeviceLink(device)


class StagingArena:
    """One call's words, on both sides: see csrc/device/job.h. It begins with `jobs` jobs."""

    def __init__(self, link: DeviceLink, words: int, jobs: int) -> None:
        self.link = link
        self.host, self.device = link.pinned(words, torch.int32), link.landing(words)
        self.array = self.host.numpy()
        size = _core.device.JOB_SIZE
        self.jobs = self.array[: 2 * jobs * size].view(np.int64).reshape(jobs, size)

    def send(self) -> None:
        self.link.upload(self.host, self.device)

    def fetch(self, first: int) -> Download:
        """Starts to bring back the words from `first` on."""
        return self.link.download(self.device[first:], self.host[first:])
