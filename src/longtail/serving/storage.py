"""From the tiers that a user lists to the store that holds a bundle's rows in them."""

from collections.abc import Iterable

from longtail.errors import InvalidValueError
from longtail.serving.memory import MemoryStore
from longtail.serving.redis_store import RedisStore
from longtail.serving.store import Store
from longtail.serving.tiered import TieredStore
from longtail.table.storage import Disk, Mapped, Memory, Redis, Tier, listed

Storage = Tier | Redis | Iterable[Tier | Redis] | None


def store_for(storage: Storage) -> Store:
    """At most a cache, whose limit is for all the tables together, over one tier with no limit."""
    tiers = listed(storage)
    cached = len(tiers) > 1 and isinstance(tiers[0], Memory) and tiers[0].limit
    cache, below = (tiers[0], tiers[1:]) if cached else (None, tiers)
    match below:
        case [] | [Memory(limit=None, numa_node=None)] if not cache:
            return MemoryStore()
        case [Redis() as where]:
            if cache and cache.numa_node is not None:
                raise InvalidValueError("the cache over Redis cannot be bound to a NUMA node")
            return RedisStore(cache, where)
        case [Memory(limit=None) | Mapped(limit=None) | Disk() as tier]:
            return TieredStore(cache, tier)
    raise InvalidValueError(
        "a bundle's storage is one tier with no limit (Memory, Mapped, Disk or Redis), perhaps "
        f"under a Memory(limit) as its cache, not {tiers}"
    )


def storage_from_flags(memory: str | None, spill: str | None, redis: str | None) -> Storage:
    """What `longtail serve` means by --memory, --spill and --redis."""
    if spill and redis:
        raise InvalidValueError("rows go either to --spill or to --redis; choose one")
    if memory and not (spill or redis):
        raise InvalidValueError("--memory needs --spill FOLDER or --redis URL for the other rows")
    cache = [Memory(memory)] if memory else []
    return [*cache, Disk(spill)] if spill else [*cache, Redis(redis)] if redis else None
