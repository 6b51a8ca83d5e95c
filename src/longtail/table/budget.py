"""One memory budget for many tables, shared out by their use."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

from longtail.errors import StorageError
from longtail.table.runtime import explaining
from longtail.table.state import state_of
from longtail.table.storage import Device, Memory, Tier
from longtail.table.table import Table

_HEADROOM = 0.02  # Of the budget, for the indexes to grow into between two sharings.
_LONGEST_WAIT = 256
_SPARE_ROWS = 4096  # What a table may keep in memory beyond its present rows, with a quarter more.


class Budget:
    """Keeps the tables' indexes, counters and cached rows within one limit together.

    It moves each table from plain memory to a share of `cache` over `below`, and over its own
    tiers in `between`, if any. Indexes and counters cannot spill, so they are paid for first.

    Attributes:
        fixed: the bytes of those, at the last `enforce_budget`.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        cache: Memory,
        below: Tier,
        between: Sequence[Sequence[Tier]] = (),
    ) -> None:
        assert cache.limit
        self._tables, self._limit = list(map(state_of, tables)), int(cache.limit)
        # Until their use is known, which includes loading, leave most of it to the indexes.
        first_share = replace(cache, limit=max(1, self._limit // (4 * len(self._tables) or 1)))
        self._in_memory: list[list[bool]] = []  # By table and host tier.
        for table, middle in itertools.zip_longest(self._tables, between):
            above = [tier for tier in table.storage if isinstance(tier, Device)]
            host = [first_share, *(middle or ()), below]
            table.store_in([*above, *host])
            self._in_memory.append([isinstance(tier, Memory) for tier in host])
        self._uses, self._lookups = [0.0] * len(self._tables), [0] * len(self._tables)
        self._admitted = [0] * len(self._tables)
        self._calls = self._due = self.fixed = 0
        self._shared_out = 0  # What the limit left for rows, at the last sharing.

    def set_limit(self, limit: int) -> None:
        """Changes the limit, from the next `enforce_budget` on."""
        self._limit = limit

    def enforce_budget(self, strict: bool = True) -> None:
        """Spills rows until the tables fit the limit.

        Call it after each step or load. It is cheap unless the shares have to change.

        Raises:
            StorageError: With `strict`, if the indexes and counters alone are over the limit.
        """
        self._calls += 1
        states = [table.host.tier_stats() for table in self._tables]
        caches = [tiers[0][1] for _, tiers in states]
        fixed = sum(table.host.nbytes() for table in self._tables)
        for (_, tiers), in_memory in zip(states, self._in_memory, strict=True):
            fixed -= sum(size for _, size, _ in itertools.compress(tiers, in_memory))
        self.fixed = fixed
        if strict and fixed > self._limit:
            raise StorageError(
                f"the tables' indexes and counters take {shown(fixed)}, and cannot spill "
                f"to disk, but the memory budget is {shown(self._limit)}; raise it, or "
                "bound the tables with a filter or eviction"
            )
        lookups = [sum(hits for *_, hits in tiers) for _, tiers in states]
        if any(map(operator.lt, lookups, self._lookups)):  # A load has set the shares back.
            self._calls = self._due = 1
        left = self._limit - fixed
        if self._calls < self._due and self._shared_out - left < self._limit * _HEADROOM / 2:
            return
        self._due = self._calls + min(self._calls, _LONGEST_WAIT)
        self._shared_out = left
        weights, needs = [], []
        for i, (row_bytes, tiers) in enumerate(states):
            rows = sum(held for held, *_ in tiers)
            admitted = self._tables[i].host.counters()["admitted"]  # No lookup counts a new id.
            gains = lookups[i] - self._lookups[i], admitted - self._admitted[i]
            self._uses[i] = self._uses[i] / 2 + sum(max(gain, 0) for gain in gains)
            self._admitted[i] = admitted
            weights.append((self._uses[i] + 1) * row_bytes)
            needs.append((rows * 1.25 + _SPARE_ROWS) * row_bytes)
        self._lookups = lookups
        shares = _divide(max(self._limit * (1 - _HEADROOM) - fixed, 0), weights, needs)
        for i in sorted(range(len(shares)), key=lambda i: shares[i] - caches[i]):  # Shrink first.
            with explaining([self._tables[i]]):
                self._tables[i].host.set_top_limit(shares[i])
        self.enforce_budget(strict)  # A table's first spill takes buffers, which count too.


def _divide(total: float, weights: Sequence[float], needs: Sequence[float]) -> list[int]:
    """Divides `total` by the weights. What one does not need goes to the others."""
    shares, weight_left = [0] * len(weights), sum(weights)
    for i in sorted(range(len(weights)), key=lambda i: needs[i] / weights[i]):
        shares[i] = int(min(needs[i], total * weights[i] / max(weight_left, weights[i])))
        total, weight_left = total - shares[i], weight_left - weights[i]
    return shares


def shown(size: int) -> str:
    return f"{size:,} bytes" if size < 2**20 else f"{size / 2**20:,.1f} MiB"
