"""Storage tiers. They decide where rows are kept, and never what the rows are."""

import errno
import itertools
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.files import PathLike, locate, reporting
from longtail.table import checks
from longtail.urls import redacted

Size: TypeAlias = int | str
"""Bytes, or text such as "2GiB" or "1.5 GB"."""
CoreTier: TypeAlias = tuple[_core.Tier, int | None, bool, int, bytes]

_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i?)b|b)?", re.ASCII | re.IGNORECASE)
_NODES = Path("/sys/devices/system/node")


def size(name: str, value: object) -> int:
    """Reads `value` as a positive number of bytes."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip())):
            raise InvalidValueError(
                f"{name} must be bytes, or text such as '512MiB' or '2GB', not {value!r}"
            )
        power = " kmgt".index((match[2] or " ").lower())
        value = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
    return checks.integer(name, value, 1)


@dataclass(frozen=True)
class Device:
    """GPU memory, as a cache of the hottest rows and their optimizer state."""

    limit: Size

    def __post_init__(self) -> None:
        checks.settle(self, "limit", size)


@dataclass(frozen=True)
class Memory:
    """Main memory. The limit is a hard one, and counts whole rows, optimizer state included.

    Args:
        policy: Which rows stay when a lower tier takes the rest: the most often used lately
            ("lfu"), or the latest used ("lru").
        numa_node: Take the memory from this node alone, such as one of CXL or persistent memory.
    """

    limit: Size | None = None
    policy: Literal["lfu", "lru"] = "lfu"
    numa_node: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            checks.settle(self, "limit", size)
        if self.policy not in ("lfu", "lru"):
            raise InvalidValueError(f"Memory's policy is 'lfu' or 'lru', not {self.policy!r}")
        if self.numa_node is not None:
            checks.settle(self, "numa_node", checks.integer, 0, 2**31 - 1)
            _check_node(self.numa_node)


@dataclass(frozen=True)
class Mapped:
    """A mapped scratch file in the folder `path`. On a DAX mount, it bypasses the page cache."""

    path: PathLike
    limit: Size | None = None

    def __post_init__(self) -> None:
        checks.settle(self, "path", _local_folder)
        if self.limit is not None:
            checks.settle(self, "limit", size)


@dataclass(frozen=True)
class Disk:
    """A scratch file in the folder `path`, which should be on an SSD."""

    path: PathLike

    def __post_init__(self) -> None:
        checks.settle(self, "path", _local_folder)


@dataclass(frozen=True)
class Redis:
    """A Redis or Valkey server that holds a bundle's rows for a fleet. It is for serving only."""

    url: str

    def __post_init__(self) -> None:
        if not (isinstance(self.url, str) and re.match("(rediss?|unix)://", self.url)):
            raise InvalidValueError("Redis's url must start with redis://, rediss:// or unix://")

    def __repr__(self) -> str:
        """Without any password."""
        scheme, _, rest = redacted(self.url).partition("://")
        return f"Redis('{scheme}://{rest.rpartition('@')[2].partition('?')[0]}')"


Tier: TypeAlias = Device | Memory | Mapped | Disk
KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Tier)}
"""The tiers, by the names that configs and flags use."""


def listed(storage: object) -> list[Any]:
    """Checks a `storage` argument, and lists its tiers."""
    tiers = list(storage) if isinstance(storage, Iterable) else [storage] * (storage is not None)
    if not all(isinstance(tier, Tier | Redis) for tier in tiers):
        raise InvalidTypeError(
            "storage must be a list such as [lt.storage.Memory('2GiB'), lt.storage.Disk('spill')], "
            f"not {storage!r}"
        )
    return tiers


def as_tiers(storage: Tier | Iterable[Tier] | None) -> tuple[Tier, ...]:
    """Checks and lists a table's tiers from the top down. There is always one on the host."""
    tiers = listed(storage)
    if any(isinstance(tier, Redis) for tier in tiers):
        raise InvalidValueError("Redis holds rows for serving only; a table can spill to Disk")
    for upper, lower in itertools.pairwise(tiers):
        if isinstance(lower, Device):
            raise InvalidValueError(f"{lower} can only be the first tier")
        if isinstance(upper, Disk) or upper.limit is None:
            way_out = "put it last" if isinstance(upper, Disk) else "give it one, or put it last"
            raise InvalidValueError(
                f"{upper} has no limit, so no row would reach {lower}; {way_out}"
            )
    if len(host := host_tiers(tiers)) > _core.MAX_TIERS:
        raise InvalidValueError(f"a table has at most {_core.MAX_TIERS} tiers on the host")
    return tuple(tiers if host else [*tiers, Memory()])


def host_tiers(tiers: Iterable[Tier]) -> list[Memory | Mapped | Disk]:
    return [tier for tier in tiers if not isinstance(tier, Device)]


def core_tiers(tiers: Iterable[Tier]) -> list[CoreTier]:
    """Converts the host's tiers for the core, and makes their folders. Plain memory needs none."""
    match host := host_tiers(tiers):
        case [Memory(limit=None, numa_node=None)]:
            return []
    return [_core_tier(tier) for tier in host]


def _core_tier(tier: Memory | Mapped | Disk) -> CoreTier:
    limit = None if isinstance(tier, Disk) or tier.limit is None else int(tier.limit)
    if isinstance(tier, Memory):
        node = -1 if tier.numa_node is None else tier.numa_node
        return _core.Tier.memory, limit, tier.policy == "lru", node, b""
    with reporting("keep rows in", tier.path):  # Now, not hours later when memory is full.
        os.makedirs(tier.path, exist_ok=True)
        tempfile.TemporaryFile(dir=tier.path).close()
    kind = _core.Tier.mapped if isinstance(tier, Mapped) else _core.Tier.disk
    return kind, limit, False, -1, os.fsencode(tier.path)


def _local_folder(name: str, path: PathLike) -> str:
    system, inner = locate(path)
    if system or "\0" in inner:
        raise InvalidValueError(f"{name} must be a folder on this machine, not {path!r}")
    return os.path.abspath(inner)


def _check_node(node: int) -> None:
    if not (error := _core.try_numa_node(node)):
        return
    nodes = sorted(int(path.name[4:]) for path in _NODES.glob("node[0-9]*"))
    if error == errno.EINVAL and node not in nodes:
        have = ", ".join(map(str, nodes)) or "none"
        raise InvalidValueError(f"there is no NUMA node {node}; this machine has {have}")
    raise InvalidValueError(
        f"this process may not take memory from NUMA node {node} ({os.strerror(error)}); "
        "choose a node that has memory, and in a container allow CAP_SYS_NICE"
    )
