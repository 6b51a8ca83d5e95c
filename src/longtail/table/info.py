"""What a table can tell about itself, and about one key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.table.admission import Bloom, waiting_counts
from longtail.table.keys import KeyArray
from longtail.table.ranks import Ranks
from longtail.table.runtime import explaining
from longtail.table.state import TableState
from longtail.table.storage import Device, host_tiers

_SUMMED = ("rows", "pending", "bytes", "admitted", "evicted", "overflowed")


@dataclass(frozen=True)
class TierStats:
    """One storage tier.

    Attributes:
        kind: "device", "memory", "mapped" or "disk".
        rows: Rows that it holds. Those on a device keep their place on the host too.
        bytes: What it takes, of memory or of disk.
        hit_rate: Of the rows that lookups have found since the table was made, loaded, cleared or
            given another optimizer, the share that was here. A row counts once in a lookup.
    """

    kind: str
    rows: int
    bytes: int
    hit_rate: float


@dataclass(frozen=True, eq=False)
class Stats(Mapping[str, Any]):
    """Readable as attributes or as a mapping.

    Attributes:
        rows: Rows held.
        pending: Unadmitted ids that are being counted exactly.
        bytes: Memory for rows, optimizer state, counters and indexes.
        admitted: Rows that steps have created, ever.
        evicted: Rows that policies have removed, ever.
        overflowed: Those of them that a `Capacity` removed in the very step that wrote them.
        clock: Steps that have reached the table.
        tiers: From the top down.
    """

    rows: int
    pending: int
    bytes: int
    admitted: int
    evicted: int
    overflowed: int
    clock: int
    tiers: tuple[TierStats, ...]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def total(own: Stats, shards: Sequence[Mapping[str, Any]]) -> Stats:
    """Adds up the stats of all a table's shards. `tiers` stay those of `own`."""
    sums: dict[str, Any] = {key: sum(shard[key] for shard in shards) for key in _SUMMED}
    return replace(own, **sums)


def totals(own: Mapping[str, Stats], ranks: Ranks) -> dict[str, Stats]:
    """Gathers the `total` of each table, given this rank's shards."""
    every = ranks.gather({name: {key: own[name][key] for key in _SUMMED} for name in own})
    return {name: total(own[name], [theirs[name] for theirs in every]) for name in own}


@dataclass(frozen=True, eq=False)
class KeyInfo:
    """One id's standing in a table.

    Attributes:
        key: The id's key.
        admitted: Whether it has a row.
        count: How often it was trained on. 0 if it never was, or has been evicted or forgotten.
        estimated: Whether `count` is a Bloom filter's estimate, which stops below `min_count`.
        last_step: The table's clock when it was last written or counted, if that is known.
        vector: Its row, if it has one.
        text: Its text, with `keep_strings`.
    """

    key: int
    admitted: bool
    count: int
    estimated: bool = False
    last_step: int | None = None
    vector: NDArray[np.float32] | None = None
    text: str | None = None


def stats_of(table: TableState) -> Stats:
    core, storage, device = table.host, table.storage, table.device
    with explaining([table]):
        counters, rows, pending = core.counters(), core.size(), core.size(True)
        memory = core.nbytes()
        counts = core.tier_stats()[1] or [(rows, memory, 1)]
    del counters["seed"], counters["updates"]
    found = max(sum(hits for *_, hits in counts), 1)
    top = TierStats("device", *(device.tier_stats() if device else (0, 0, 0.0)))
    tiers = (top,) * isinstance(storage[0], Device) + tuple(
        TierStats(type(tier).__name__.lower(), held, size, (1 - top.hit_rate) * hits / found)
        for tier, (held, size, hits) in zip(host_tiers(storage), counts, strict=True)
    )
    return Stats(rows, pending, memory, **counters, tiers=tiers)


def describe(table: TableState, keys: KeyArray) -> KeyInfo:
    """Tells the standing of the one key in `keys`."""
    key, found, vector = keys.item(), np.empty(1, np.bool_), np.empty((1, table.dim), np.float32)
    count, step = np.empty(1, np.int64), np.empty(1, np.int64)
    admit = table.options.admit
    cap = admit.min_count - 1 if isinstance(admit, Bloom) else 0  # No estimate means more.
    with table.writing() as core:
        text = table.strings.of(keys)[0] if table.strings else None
        core.read(keys, found, vector, counts=count, last_steps=step)
        if found[0]:
            return KeyInfo(key, True, count.item(), False, step.item(), vector[0], text)
        core.read(keys, found, counts=count, last_steps=step, pending=True)
        if found[0]:
            return KeyInfo(key, False, waiting_counts(count).item(), False, step.item(), None, text)
        if cap:
            core.estimate(keys, count)
    return KeyInfo(key, False, min(count.item(), cap), estimated=cap > 0)
