"""Moves tables out of plain memory when the process nears a limit on it."""

import contextlib
import re
import resource
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from longtail import cgroups
from longtail.errors import LongtailWarning, StorageError
from longtail.table.budget import Budget, shown
from longtail.table.state import state_of
from longtail.table.storage import Disk, Memory
from longtail.table.table import Table

_SECONDS_PER_LOOK = 0.1  # And as long again for each GiB to spare, up to 10.
# What stays free, for a step's, a save's or a load's buffers: so many bytes, and of the limit.
_HEADROOM_BYTES, _HEADROOM_SHARE = 256 << 20, 0.05
_LEAST_BYTES = 32 << 20  # Smaller tables have too little to give back. No budget is below this.
_NO_LIMIT = 2**62  # Version 1 of cgroups writes a number above this.


class Limit(NamedTuple):
    """A limit on this process's memory, and how much is left under it, in bytes.

    Files that the system has cached count as free, since it drops them when it must.

    Attributes:
        virtual: whether memory counts as soon as it is mapped, before any of it is used.
    """

    name: str
    total: int
    free: int
    virtual: bool = False


class _Cgroups(NamedTuple):
    """The names that one version of cgroups has for things."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]


_VERSIONS = (
    _Cgroups(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    _Cgroups(
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
)


class Spiller:
    """Leaves tables in plain memory while there is room, and then gives them a `Budget`.

    The budget follows what is free, so processes that share a limit make room for each other.

    Attributes:
        notice: what to tell the user, once the tables have spilled.
    """

    def __init__(self, tables: Iterable[Table], below: Disk) -> None:
        self._tables, self._below = list(tables), below
        self._budget: Budget | None = None
        self._next_look = 0.0
        self.notice: str | None = None
        for table in self._tables:
            state_of(table).spiller = weakref.ref(self)

    def enforce_budget(self) -> None:
        """Spills rows until the tables fit. It is cheap enough to call after every step.

        Raises:
            StorageError: If memory is all but used up by what cannot spill.
        """
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_PER_LOOK
            self._look(sum(state_of(table).host.nbytes() for table in self._tables))
        if self._budget:
            self._budget.enforce_budget(strict=False)

    def expect(self, size: int, held: int) -> None:
        """Spills now if the tables, which hold `held` bytes, could not grow to `size`."""
        if not self._budget:
            self._look(held, size - held)

    def announce(self, notice: str) -> None:
        """Warns, unless it has already."""
        if not self.notice:
            self.notice = notice
            warnings.warn(notice, LongtailWarning, stacklevel=2)

    def _look(self, held: int, coming: int = 0) -> None:
        size = held + coming
        if size < _LEAST_BYTES and not self._budget:
            return
        growing = self._budget.fixed if self._budget else size
        if not (spares := [(_spare(limit, growing), limit) for limit in limits()]):
            return
        spare, limit = min(spares)
        self._next_look += _SECONDS_PER_LOOK * min(max((spare - coming) >> 30, 0), 10)
        allowed = max(held + spare, _LEAST_BYTES)
        if self._budget:
            _check_room(limit, self._budget.fixed, held)
            self._budget.set_limit(allowed)
        elif spare < coming:
            self._budget = Budget(self._tables, Memory(allowed), self._below)
            self.announce(
                f"the tables ({shown(size)}) are near the limit of {limit.name} "
                f"({shown(limit.total)}), so their rows spill to {self._below.path}; that changes "
                "no result, but may be slower"
            )


def limits() -> Iterator[Limit]:
    """Lists the limits of the machine, each cgroup and the address space. Only Linux tells."""
    with contextlib.suppress(OSError, KeyError):
        machine = _figures(cgroups.PROC / "meminfo")
        yield Limit("the machine's memory", machine["MemTotal"], machine["MemAvailable"])
    for version in _VERSIONS:
        for folder in cgroups.folders(version.controller):
            with contextlib.suppress(OSError, ValueError):
                yield from _cgroup_limit(version, folder)
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with contextlib.suppress(OSError, KeyError):
            free = most - _figures(cgroups.PROC / "self/status")["VmSize"]
            yield Limit("the process's address space", most, free, virtual=True)


def _cgroup_limit(version: _Cgroups, folder: Path) -> Iterator[Limit]:
    texts = ((folder / name).read_text().strip() for name in version.limits)
    total = min(_NO_LIMIT if text == "max" else int(text) for text in texts)
    if total < _NO_LIMIT:
        stats = _figures(folder / "memory.stat")
        cached = sum(stats.get(name, 0) for name in version.cached)
        used = int((folder / version.usage).read_text()) - cached
        yield Limit("the container's memory", total, total - used)


def _figures(path: Path) -> dict[str, int]:
    """Reads lines such as `MemTotal: 16 kB` and `active_file 4096`."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text(errors="replace"), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _spare(limit: Limit, growing: int) -> int:
    """Returns the bytes to spare. An array that grows first maps twice its size anew."""
    headroom = _HEADROOM_BYTES + int(limit.total * _HEADROOM_SHARE)
    return limit.free - headroom - 2 * growing * limit.virtual


def _check_room(limit: Limit, fixed: int, held: int) -> None:
    if limit.free + held - fixed < _HEADROOM_BYTES // 2 < fixed:
        raise StorageError(
            f"the tables' indexes and counters take {shown(fixed)}, and cannot spill to disk, but "
            f"little is left of {limit.name} ({shown(limit.total)}); resume the run with more, or "
            "bound the tables with a filter or eviction"
        )
