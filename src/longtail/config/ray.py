"""The `[ray]` section of a run config, and what it cannot be combined with."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from longtail.settings import Settings
from longtail.table.shard import BUCKETS

if TYPE_CHECKING:
    from longtail.config.run import RunConfig

_STALENESS_PER_WORKER = 32
_ADDING_RULES = ("sgd", "adagrad", "rowwise_adagrad")


def _address(value: str) -> str:
    found = re.fullmatch(r"local|auto|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", value)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError(
            f"{value!r} is not a Ray cluster; give local, or on a node of one, auto or HOST:PORT"
        )
    return value


class RayOptions(Settings):
    """The settings of asynchronous training, which is off without an `address`.

    Attributes:
        threads: for each worker and each server.
        update: what workers send for tables.
        staleness: the most updates that a step may miss between reading and pushing.
        timeout: the seconds after which a silent server counts as dead. A worker gets twice that.
        restarts: how many deaths in a row, with no progress between, are survived.
    """

    address: Annotated[str, AfterValidator(_address)] | None = None
    workers: PositiveInt = 2
    servers: int = Field(default=1, ge=1, le=BUCKETS)
    threads: PositiveInt = 1
    update: Literal["gradient", "delta"] = "gradient"
    staleness: NonNegativeInt | None = None
    timeout: PositiveFloat = 300
    restarts: NonNegativeInt = 3

    @property
    def most_missed(self) -> int:
        return _STALENESS_PER_WORKER * self.workers if self.staleness is None else self.staleness


def conflicts(config: RunConfig) -> Iterator[str]:
    """Yields each reason why the `[ray]` section cannot work with the rest of the config."""
    if not config.ray.address:
        if config.ray != RayOptions():
            yield "--workers, --servers and the `ray` settings need --ray ADDRESS or --ray local"
        return
    if config.is_online:
        yield (
            "--ray hands out files that are all there at the start, so it cannot train online; "
            "use one process or torchrun"
        )
    storage = config.storage
    tiers = [*storage.tiers, *(tier for own in storage.features.values() for tier in own)]
    if config.train.device != "cpu" or any(tier.kind == "device" for tier in tiers):
        yield "--ray runs its workers and servers on CPUs; remove --device and any device tier"
    if config.ray.update == "delta":
        yield from (f'{reason}; use ray.update="gradient"' for reason in _against_deltas(config))


def _against_deltas(config: RunConfig) -> Iterator[str]:
    optimizer, tables = config.optimizer, config.tables
    for rule in (optimizer.tables, optimizer.wide, *optimizer.features.values()):
        if rule.name not in _ADDING_RULES:
            yield (
                f"the state of {rule.name} does not add up, so deltas would spoil it (only that of "
                f"{', '.join(_ADDING_RULES)} does)"
            )
    for table in (tables, *map(tables.of, tables.features)):
        if table.dtype != "float32":
            yield f"{table.dtype} rows would round small deltas away"
        if table.admit.min_count > 1:
            yield "a delta creates its row at once, so it would pass by the admission filter"
