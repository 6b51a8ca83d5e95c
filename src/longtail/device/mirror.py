"""What a device holds of one table: the memory of its tier, and its pending gradient."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail import _core
from longtail.device import limit_of
from longtail.device.link import DeviceLink, Download, StagingArena
from longtail.errors import StateError
from longtail.table.runtime import explaining
from longtail.table.state import TableState

_LEAST = 1 << 14  # Words: a tier starts at about this size, and doubles.
_PIECE = 1 << 23  # Words written back at a time.


class _Lock:
    """Held by whoever uses any mirror. It comes after the tables' write locks."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()


LOCK = _Lock()
os.register_at_fork(after_in_child=lambda: setattr(LOCK, "mutex", threading.RLock()))


class Sums:
    """One backward pass's buffer, with the sums of all its tables' keys."""

    _download: Download

    def __init__(self, link: DeviceLink, floats: int) -> None:
        self.link, self.tensor, self.number = link, link.empty(floats), next(link.passes)

    def start_fetching(self, floats: int) -> None:
        """Call it once the pass's kernels are launched, even for no floats."""
        link, self._fetched = self.link, floats
        if floats:
            self._download = link.download(self.tensor[:floats], link.pinned(floats))
        else:
            self._download = link.mark()

    def on_host(self, floats: int) -> NDArray[np.float32]:
        """At least the first `floats`."""
        if floats > self._fetched:
            with self.link.using():
                self.start_fetching(floats)
        return self._download.result().numpy()

    def is_safe(self) -> bool:
        """Whether any rule can take every sum, here and in later passes. It waits for this one."""
        self._download.result()
        return int(self.link.alarm) < self.number


class Transit:
    """Rows that a call has pushed off the device, on their way to the host."""

    def __init__(self, arena: StagingArena, first: int, mirrors: Sequence["Mirror"]) -> None:
        self._array, self._download = arena.array, arena.fetch(first)
        self._owners = [weakref.ref(mirror) for mirror in mirrors]

    def land(self) -> None:
        mirrors = [m for owner in self._owners if (m := owner()) and m.transit is self]
        self._download.result()
        with explaining(mirrors):
            _core.device.land([one.core for one in mirrors], self._array, torch.get_num_threads())
        for mirror in mirrors:
            mirror.transit = None


class Mirror:
    """A table's `DevicePart`. The core's half says which rows are where: csrc/device/mirror.h."""

    def __init__(self, table: TableState, link: DeviceLink) -> None:
        self.link, self._table, self._dim = link, weakref.ref(table), table.dim
        self.limit = limit_of(table) and max(limit_of(table) // 4, 1)  # In words.
        self.core = _core.device.Mirror(table.host, self.limit)
        self.memory: Tensor | None = None
        self.borrowed: Tensor | None = None  # Where a working copy's vectors are.
        self.sums: Sums | None = None
        self.transit: Transit | None = None
        self.is_dirty = False  # Whether a slot may be newer than the host's row.
        self.is_lost = False

    def settle(self) -> None:
        """Makes it ready for a call."""
        if self.is_lost:
            raise StateError(
                f"the GPU failed while it held the newest rows of {self}; load a checkpoint"
            )
        if self.transit:
            self.transit.land()

    def write_back(self) -> None:
        """Brings the host's rows up to date. The device keeps its own."""
        if self.borrowed is not None:
            self._return_borrowed()
        if not self.limit:
            return
        with LOCK.mutex:
            if not (self.is_dirty or self.transit or self.is_lost):
                return
            with self.link.using(), explaining([self]):
                self.settle()
                self._write_slots(self.core.dirty_slots())
                self.is_dirty = False

    def _return_borrowed(self) -> None:
        with LOCK.mutex, self.link.using(), explaining([self]):
            if self.borrowed is not None:
                self.core.return_borrowed(self._fetched(self.borrowed), torch.get_num_threads())
                self.borrowed = None

    def _write_slots(self, slots: NDArray[np.int64]) -> None:
        if self.memory is None:
            return
        (used, stride, width), dim = self.core.shape(), self._dim
        rows, threads = self.memory[: used * stride].view(used, stride), torch.get_num_threads()
        for start in range(0, len(slots), count := max(_PIECE // stride, 1)):
            piece = slots[start : start + count]
            chosen = rows[torch.from_numpy(piece).to(rows.device)]
            values, states = chosen[:, :dim].contiguous(), chosen[:, dim : dim + width].contiguous()
            self.core.write_back(piece, self._fetched(values), self._fetched(states), threads)

    def _fetched(self, rows: Tensor) -> NDArray[np.float32]:
        download = self.link.download(rows.flatten(), self.link.pinned(rows.numel()))
        return download.result().view(rows.shape).numpy()

    def drain(self) -> None:
        """Empties the tier, and keeps its memory."""
        self.write_back()
        self.core.clear()

    def grow(self, words: int) -> None:
        """Makes room for `words`, or all that the limit allows. That may empty the tier."""
        size = self.limit
        while size // 2 >= max(words, _LEAST):
            size //= 2
        # Even for a moment, the old and the new together may not pass the limit.
        if self.memory is not None and len(self.memory) + size > self.limit:
            self.drain()
            self.core.attach(0, 0)
            self.memory = None
        try:
            larger = self.link.empty(size)
        except torch.OutOfMemoryError as error:
            raise StateError(
                f"the GPU has no room for {4 * size:,} bytes of the rows of {self}; lower the "
                "limit of its lt.storage.Device. No row was lost"
            ) from error
        if self.memory is not None:
            larger[: len(self.memory)] = self.memory
        self.core.attach(larger.data_ptr(), size)
        self.memory = larger

    def discard(self) -> None:
        """Drops the pending gradient."""
        with LOCK.mutex:
            self.core.discard()
            self.sums = None

    def discard_gradient(self) -> None:
        if self.sums:
            self.discard()

    def scale(self, factor: float) -> None:
        """Scales the pending gradient."""
        with LOCK.mutex:
            self.core.scale(factor)

    def release(self) -> None:
        """Gives the host everything, and leaves the table."""
        with LOCK.mutex:
            self.write_back()
            hand_down([self])
            if (table := self._table()) and table.device is self:
                table.device = None

    def tier_stats(self) -> tuple[int, int, float]:
        """Rows, bytes and hit rate."""
        rows, hits, misses = self.core.stats()
        return rows, 0 if self.memory is None else self.memory.nbytes, hits / max(hits + misses, 1)

    def __str__(self) -> str:
        return str(self._table() or "a table")


def mirrors_of(tables: Iterable[TableState], link: DeviceLink) -> list[Mirror]:
    """Returns each table's mirror on this device, making it or moving it from another."""
    mirrors = []
    for table in tables:
        if (mirror := cast("Mirror | None", table.device)) is None or mirror.link is not link:
            if mirror:
                mirror.release()
            mirror = table.device = Mirror(table, link)
        mirrors.append(mirror)
    return mirrors


def has_host_gradient(table: TableState) -> bool:
    return _core.device.Mirror(table.host, 0).has_host_gradient()


def make_ready(mirrors: Iterable[Mirror], link: DeviceLink) -> None:
    """Before a call's kernels, on their stream."""
    for mirror in mirrors:
        if mirror.transit or mirror.is_lost:
            mirror.settle()
        if link.has_many_streams:
            for tensor in (
                mirror.memory,
                mirror.borrowed,
                mirror.sums.tensor if mirror.sums else None,
            ):
                if tensor is not None:
                    link.claim(tensor)


def hand_down(mirrors: Iterable[Mirror]) -> None:
    """Moves their pending gradients to the host's tables."""
    for sums, members in grouped(mirrors, "sums").items():
        if sums is None:
            continue
        cores = [mirror.core for mirror in members]
        floats = max(first + size for first, size, _ in (core.pending() for core in cores))
        with explaining(members):
            _core.device.hand_down(cores, sums.on_host(floats), torch.get_num_threads())
        for mirror in members:
            mirror.sums = None


def grouped(mirrors: Iterable[Mirror], attribute: str) -> dict[Any, list[Mirror]]:
    groups: dict[Any, list[Mirror]] = {}
    for key, run in itertools.groupby(mirrors, attrgetter(attribute)):
        groups.setdefault(key, []).extend(run)
    return groups
