"""The memory that a captured graph runs in.

Nothing is reused while any tensor that has left a call can still see it. Such tensors are made
over a NumPy view of the memory, their lease, which they keep alive: once the lease is gone, so
are they. That one rule makes held outputs, threads and several pending forwards safe.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail.graph.liveness import Buffer

Lease: TypeAlias = NDArray[np.uint8]
Sizes: TypeAlias = tuple[int, ...]
Take: TypeAlias = Callable[[int, Sizes, Sizes], Tensor]

_ALIGNMENT = 64  # As torch's own. A library may round differently at another alignment.
_HEADROOM = 1.125  # For a buffer whose size varies, so that plans soon stop growing.
_WINDOW = 256  # Memory that this many calls have not needed is given back.
_SMALLEST_BLOCK = 16 * 1024  # Below this, malloc has memory at hand and meets no page fault.
_BLOCKS_KEPT = 2  # A caller usually holds one output while it asks for the next.


@dataclass(frozen=True)
class Plan:
    """Where in an arena each buffer goes. It serves any call whose buffers fit its capacities."""

    capacities: Sequence[int]
    offsets: Sequence[int]
    size: int


class Block:
    """Aligned bytes that one holder has at a time."""

    def __init__(self, size: int) -> None:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        self.memory, self.address = memory[start : start + size], memory.ctypes.data + start
        self._lease: Callable[[], Lease | None] = lambda: None

    @property
    def holder(self) -> Lease | None:
        return self._lease()

    def lease(self) -> Lease:
        view = self.memory[:]
        self._lease = weakref.ref(view)
        return view


class Arena(Block):
    """One plan's memory, for one forward and its backward."""

    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool.plan.size)
        self.plan, self.last_call, self._buffers = pool.plan, 0, pool.buffers
        self._sizes, self._outgrown = pool.sizes, pool.outgrown
        self.blocks: list[list[Block]] = [[] for _ in self._buffers]  # For those that escape.
        self._views: dict[int, tuple[Sizes, Tensor]] = {}
        self._inference = False

    def taker(self, lease: Lease) -> Take:
        """Return the function that gives one call its buffers."""
        if self._inference != torch.is_inference_mode_enabled():
            self._inference, self._views = not self._inference, {}
        views = self._views

        def take(number: int, shape: Sizes, strides: Sizes) -> Tensor:
            known = views.get(number)
            if known is not None and known[0] == shape:
                return known[1]
            return self._make(self._buffers[number], shape, strides, lease)

        return take

    def _make(self, buffer: Buffer, shape: Sizes, strides: Sizes, lease: Lease) -> Tensor:
        number, count = buffer.number, 1
        for size in shape:
            count *= size
        size = self._sizes[number] = count * buffer.dtype.itemsize
        fits = size <= self.plan.capacities[number]
        if not fits:
            self._outgrown[number] = max(size, self._outgrown.get(number, 0))
        if not fits or size < (_SMALLEST_BLOCK if buffer.escapes else 1):
            return torch.empty_strided(shape, strides, dtype=buffer.dtype, device="cpu")
        if buffer.escapes:
            memory, offset = self._block(number).lease(), 0
        else:
            memory, offset = lease if buffer.saved else self.memory, self.plan.offsets[number]
        flat = torch.frombuffer(memory, dtype=buffer.dtype, count=count, offset=offset)
        tensor = flat.set_(flat.untyped_storage(), 0, shape, strides)
        if not (buffer.escapes or buffer.saved):
            self._views[number] = shape, tensor
        return tensor

    def _block(self, number: int) -> Block:
        blocks = self.blocks[number]
        for block in blocks:
            if block.holder is None:
                return block
        blocks[:] = [Block(self.plan.capacities[number]), *blocks][:_BLOCKS_KEPT]
        return blocks[0]


class Pool:
    """The plan of one captured graph, and an arena for each call in progress.

    Attributes:
        sizes: each buffer's bytes when it was last used.
        outgrown: the bytes of those that have not fitted the plan.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers, self.sizes = buffers, [buffer.size for buffer in buffers]
        self.outgrown: dict[int, int] = {}
        self.plan: Plan = plan(buffers, self.sizes)
        self.arenas: list[Arena] = []
        self._calls = self._most_needed = 0
        self._lock = threading.Lock()

    def fresh(self) -> Take:
        """Hand out buffers in an arena that nothing else is using."""
        with self._lock:
            self._review()
            arena = next((one for one in self.arenas if one.holder is None), None)
            if arena is None:
                self.arenas.append(arena := Arena(self))
            arena.last_call = self._calls
            return arena.taker(arena.lease())

    def after(self, saved: Sequence[Any]) -> Take:
        """Hand out buffers for the last backward over `saved`, which it may then overwrite."""
        address = next((x.data_ptr() for x in saved if x.numel()), 0)
        with self._lock:
            for arena in self.arenas:
                lease = arena.holder
                if lease is not None and 0 <= address - arena.address < arena.plan.size:
                    return arena.taker(lease)
        return self.fresh()

    def _review(self) -> None:
        self._calls += 1
        self._most_needed = max(self._most_needed, sum(self.sizes))
        if self.outgrown:
            grown = self.outgrown.copy()
            self.outgrown.clear()
            old = enumerate(self.plan.capacities)
            self._replan([max(size, int(grown.get(i, 0) * _HEADROOM)) for i, size in old])
        if self._calls % _WINDOW == 0:
            if 2 * self._most_needed < sum(self.plan.capacities):
                self._replan(list(self.sizes))
            oldest = self._calls - _WINDOW
            self.arenas = [a for a in self.arenas if a.last_call > oldest or a.holder is not None]
            self._most_needed = 0

    def _replan(self, capacities: list[int]) -> None:
        """Make a new plan. An arena that is in use stays alive for as long as its tensors."""
        self.plan, self.arenas = plan(self.buffers, capacities), []


def allocator(buffers: Sequence[Buffer]) -> Take:
    """Hand out newly allocated memory for every buffer."""
    return lambda number, shape, strides: torch.empty_strided(
        shape, strides, dtype=buffers[number].dtype, device="cpu"
    )


def plan(buffers: Sequence[Buffer], capacities: Sequence[int]) -> Plan:
    """Place buffers that do not escape, largest first, each in the lowest gap of its lifetime."""
    spans = [-(-capacity // _ALIGNMENT) * _ALIGNMENT for capacity in capacities]
    offsets, size = [0] * len(buffers), 0
    placed: list[Buffer] = []
    for new in sorted((b for b in buffers if not b.escapes), key=lambda b: -spans[b.number]):
        alive = (b.number for b in placed if b.born <= new.dies and new.born <= b.dies)
        start = 0
        for other in sorted(alive, key=offsets.__getitem__):
            if offsets[other] - start >= spans[new.number]:
                break
            start = max(start, offsets[other] + spans[other])
        offsets[new.number], size = start, max(size, start + spans[new.number])
        placed.append(new)
    return Plan(list(capacities), offsets, size)
