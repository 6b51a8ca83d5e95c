"""The `[storage]` section of a run config. No result depends on it, so resuming may change it."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from longtail import _core
from longtail.data.context.spec import ContextSpec
from longtail.settings import Place, Settings
from longtail.table.storage import KINDS, Tier, size


def _checked_size(value: int | str) -> int | str:
    size("a size", value)
    return value


Size = Annotated[int | str, AfterValidator(_checked_size)]

_CONTEXT_SHARE = 0.25


class TierOptions(Settings):
    """The arguments of one tier of `lt.storage`. `path` defaults to the run's spill folder."""

    kind: Literal["device", "memory", "mapped", "disk"]
    limit: Size | None = None
    policy: Literal["lfu", "lru"] | None = None
    numa_node: int | None = Field(default=None, ge=0, lt=2**31)
    path: Place | None = None

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if unknown := self._given().keys() - KINDS[self.kind].__dataclass_fields__.keys():
            raise ValueError(f"a {self.kind} tier takes no {unknown.pop()}")
        if self.kind == "device" and self.limit is None:
            raise ValueError("a device tier needs a limit")
        return self

    def build(self, spill: str) -> Tier:
        path = {"path": spill} if self.kind in ("mapped", "disk") else {}
        tier: Tier = KINDS[self.kind](**path | self._given())
        return tier

    def usable_here(self) -> Self:
        lacking = self.numa_node is None or _core.try_numa_node(self.numa_node)
        node = None if lacking else self.numa_node
        return self.model_copy(update={"path": _if_writable(self.path), "numa_node": node})

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"kind"})


class StorageOptions(Settings):
    """The `[storage]` section.

    Attributes:
        memory: one budget, indexes included, for all tables without host tiers of their own.
        spill: the folder for the rows that do not fit. By default it is the run's.
        tiers: for each table, from the top down.
        features: tiers for the tables of single features, in place of `tiers`.
    """

    memory: Size | None = None
    spill: Place | None = None
    tiers: tuple[TierOptions, ...] = ()
    features: dict[str, tuple[TierOptions, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_way_to_limit(self) -> Self:
        if self.memory and any(tier.kind != "device" for tier in self.tiers):
            raise ValueError("storage.memory chooses the host's tiers itself; remove storage.tiers")
        return self

    def usable_here(self) -> Self:
        """Drops GPU tiers, and folders and nodes that this machine lacks, to read a run on it."""

        def host(tiers: Iterable[TierOptions]) -> tuple[TierOptions, ...]:
            return tuple(tier.usable_here() for tier in tiers if tier.kind != "device")

        features = {name: host(tiers) for name, tiers in self.features.items()}
        changes = {"spill": _if_writable(self.spill), "tiers": host(self.tiers)}
        return self.model_copy(update=changes | {"features": features})

    def beside(self, context: ContextSpec) -> tuple[Self, Self]:
        """Divides the budget between the model's tables and any side tables and histories."""
        if not self.memory or not context:
            return self, self
        part = max(int(size("storage.memory", self.memory) * _CONTEXT_SHARE), 1)
        rest = max(size("storage.memory", self.memory) - part, 1)
        return self.model_copy(update={"memory": rest}), self.model_copy(update={"memory": part})

    def with_flags(self, memory: str | None, spill: str | None) -> "StorageOptions":
        """Applies --memory, which replaces all tiers, and --spill. Alone, that puts all on disk."""
        if memory:
            return StorageOptions(memory=size("--memory", memory), spill=spill or self.spill)
        return StorageOptions(spill=spill, tiers=(TierOptions(kind="disk"),)) if spill else self


def _if_writable(folder: str | None) -> str | None:
    return folder if folder and os.access(folder, os.W_OK) else None
