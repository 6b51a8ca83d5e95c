"""The limits on this process's memory, and how much is left under each. Only Linux tells."""

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longtail import cgroups

_NO_LIMIT = 2**62  # Version 1 of cgroups writes a number above this.


class Limit(NamedTuple):
    """In bytes. Files that the system has cached count as free, since it drops them when it must.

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


def limits() -> Iterator[Limit]:
    """The machine's, that of each cgroup around the process, and any on its address space."""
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
    """From lines such as `MemTotal: 16 kB` and `active_file 4096`."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text(errors="replace"), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}
