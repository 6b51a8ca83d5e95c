"""From the tiers that a user lists to the store that holds a bundle's rows in them."""

from collections.abc import Iterable, Sequence
from typing import Any

from longtail.errors import InvalidValueError
from longtail.serving.stores.base import RowStore
from longtail.serving.stores.memory import MemoryStore
from longtail.serving.stores.redis_store import RedisStore
from longtail.serving.stores.tiered import TieredStore
from longtail.table.storage import (
    KINDS,
    Device,
    Disk,
    Memory,
    Redis,
    Tier,
    as_tiers,
    host_tiers,
    listed,
)

Storage = Tier | Redis | Iterable[Tier | Redis] | RowStore | None


def store_for(storage: Storage) -> RowStore:
    """Tiers as a table takes them, but each limit is for all the bundle's tables together."""
    if isinstance(storage, RowStore):
        return storage
    match tiers := listed(storage):
        case [] | [Memory(limit=None, numa_node=None)]:
            return MemoryStore()
        case [Redis() as where]:
            return RedisStore(None, where)
        case [Memory(limit=int(), numa_node=None) as cache, Redis() as where]:
            return RedisStore(cache, where)
    if any(isinstance(tier, Redis) for tier in tiers):
        raise InvalidValueError(
            f"Redis comes last, alone or under one Memory(limit) with no numa_node, not {tiers}"
        )
    if any(isinstance(tier, Device) for tier in tiers):
        raise InvalidValueError("a bundle is served from the host; leave out the Device tier")
    *upper, last = host_tiers(as_tiers(tiers))
    if not isinstance(last, Disk) and last.limit is not None:
        raise InvalidValueError(
            f"a bundle's last tier takes all that is left, but {last} has a limit; remove the "
            "limit, or add a Disk below"
        )
    return TieredStore([tier for tier in upper if not isinstance(tier, Disk)], last)


def storage_from_flags(
    memory: str | None, spill: str | None, redis: str | None = None, tiers: Sequence[str] = ()
) -> Storage:
    """What the commands mean by --memory, --spill, --redis and --tier."""
    if tiers and (memory or spill or redis):
        raise InvalidValueError("--tier lists the whole stack; drop --memory, --spill and --redis")
    if tiers:
        return list(map(_parse_tier, tiers))
    if spill and redis:
        raise InvalidValueError("rows go either to --spill or to --redis; choose one")
    if memory and not (spill or redis):
        raise InvalidValueError("--memory needs --spill FOLDER or --redis URL for the other rows")
    cache = [Memory(memory)] if memory else []
    return [*cache, Disk(spill)] if spill else [*cache, Redis(redis)] if redis else None


def _parse_tier(text: str) -> Tier:
    """`mapped,path=/pmem,limit=64GiB` is `Mapped(path="/pmem", limit="64GiB")`."""
    kind, *pairs = (part.strip() for part in text.split(","))
    if kind not in KINDS or kind == "device":
        raise InvalidValueError(
            f"--tier {text!r} must start with memory, mapped or disk, as in mapped,path=/pmem"
        )
    known, given = KINDS[kind].__dataclass_fields__, dict[str, Any]()
    for pair in pairs:
        key, _, value = pair.partition("=")
        if key not in known or not value:
            takes = ", ".join(f"{name}=" for name in known)
            raise InvalidValueError(f"--tier {text!r} has {pair!r}, but {kind} takes {takes}")
        given[key] = int(value) if key == "numa_node" and value.isdecimal() else value
    if "path" in known and "path" not in given:
        raise InvalidValueError(f"--tier {text!r} needs a folder, as in {kind},path=/ssd/spill")
    tier: Tier = KINDS[kind](**given)
    return tier
