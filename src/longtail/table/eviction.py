"""Eviction policies. Each runs at the end of the steps whose clock is a multiple of `every`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from longtail._core import Eviction
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table import checks
from longtail.table.shard import Shard


@dataclass(frozen=True)
class Idle:
    """Removes rows, and counters of unadmitted ids, last written more than `steps` steps ago."""

    steps: int
    every: int = 1

    def __post_init__(self) -> None:
        checks.settle(self, "steps", checks.integer, 0)
        checks.settle(self, "every", checks.integer, 1)


@dataclass(frozen=True)
class SmallNorm:
    """Removes rows whose L2 norm is below `threshold`. It reads every row, so runs seldom."""

    threshold: float
    every: int = 1000

    def __post_init__(self) -> None:
        checks.settle(self, "threshold", checks.number, above=0)
        checks.settle(self, "every", checks.integer, 1)


@dataclass(frozen=True)
class Capacity:
    """Keeps at most `rows` rows: the latest written, or the most often seen.

    Of rows that tie, the lower key goes first. A step with more new ids than this trains them
    all and then evicts as usual; `stats().overflowed` counts rows that went as soon as written.
    """

    rows: int
    by: Literal["recency", "frequency"] = "recency"
    every: int = 1

    def __post_init__(self) -> None:
        checks.settle(self, "rows", checks.integer, 1, 2**32)
        checks.settle(self, "every", checks.integer, 1)
        if self.by not in ("recency", "frequency"):
            raise InvalidValueError(f"Capacity's by is 'recency' or 'frequency', not {self.by!r}")


Policy: TypeAlias = Idle | SmallNorm | Capacity


def as_policies(evict: Policy | Iterable[Policy] | None) -> tuple[Policy, ...]:
    """Checks an `evict` argument. Capacities go last, so that other policies free places first."""
    listed = list(evict) if isinstance(evict, Iterable) else [] if evict is None else [evict]
    if not all(isinstance(policy, Policy) for policy in listed):
        raise InvalidTypeError(
            f"evict must be an Idle, SmallNorm or Capacity, or a list of them, not {evict!r}"
        )
    return tuple(sorted(listed, key=lambda policy: isinstance(policy, Capacity)))


def core_policy(policy: Policy, shard: Shard) -> tuple[Eviction, int, float, int]:
    """Converts a policy for the core: its kind, its limit, its threshold and how often it runs."""
    if isinstance(policy, Idle):
        return Eviction.idle, policy.steps, 0, policy.every
    if isinstance(policy, SmallNorm):
        return Eviction.small_norm, 0, policy.threshold, policy.every
    return Eviction[policy.by], shard.share(policy.rows), 0, policy.every
