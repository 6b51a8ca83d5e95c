"""Where a run's tables keep their rows. No result depends on it, so it may change on resuming."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

import longtail as lt
from longtail import _core
from longtail.data.batch import Batch
from longtail.data.settings import Settings, suggest
from longtail.errors import InvalidValueError
from longtail.files import PathLike, locate
from longtail.models.recommender import Recommender
from longtail.table.budget import Budget
from longtail.table.spiller import Spiller
from longtail.table.storage import Device, Disk, Mapped, Memory, Tier, size
from longtail.training.sections import Place


def _checked_size(value: int | str) -> int | str:
    size("a size", value)
    return value


Size = Annotated[int | str, AfterValidator(_checked_size)]
_KINDS: dict[str, Any] = {"device": Device, "memory": Memory, "mapped": Mapped, "disk": Disk}


class TierOptions(Settings):
    """The arguments of one of `lt.storage`. `path` defaults to the run's spill folder."""

    kind: Literal["device", "memory", "mapped", "disk"]
    limit: Size | None = None
    policy: Literal["lfu", "lru"] | None = None
    numa_node: int | None = Field(default=None, ge=0, lt=2**31)
    path: Place | None = None

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if unknown := self._given().keys() - _KINDS[self.kind].__dataclass_fields__.keys():
            raise ValueError(f"a {self.kind} tier takes no {unknown.pop()}")
        if self.kind == "device" and self.limit is None:
            raise ValueError("a device tier needs a limit")
        return self

    def build(self, spill: str) -> Tier:
        path = {"path": spill} if self.kind in ("mapped", "disk") else {}
        tier: Tier = _KINDS[self.kind](**path | self._given())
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
        """For reading a run on any machine: without the GPU, and the folders and nodes it lacks."""

        def host(tiers: Iterable[TierOptions]) -> tuple[TierOptions, ...]:
            return tuple(tier.usable_here() for tier in tiers if tier.kind != "device")

        features = {name: host(tiers) for name, tiers in self.features.items()}
        changes = {"spill": _if_writable(self.spill), "tiers": host(self.tiers)}
        return self.model_copy(update=changes | {"features": features})

    def with_flags(self, memory: str | None, spill: str | None) -> "StorageOptions":
        """--memory takes the place of all tiers. With --spill alone, every row is on disk."""
        if memory:
            return StorageOptions(memory=size("--memory", memory), spill=spill or self.spill)
        return StorageOptions(spill=spill, tiers=(TierOptions(kind="disk"),)) if spill else self


class Storage:
    """Puts a model's tables into their tiers. Those with none spill when memory runs short.

    With no `options`, all stay in memory, as a worker's copies of rows must.
    """

    def __init__(self, options: StorageOptions | None, model: Recommender, run: PathLike) -> None:
        watched = options and not options.memory
        options = options or StorageOptions()
        spill = self.spill = options.spill or _scratch_folder(run)
        behind = [(name, table) for name in model.features for table in model.tables_of(name)]
        owners = list(dict(behind))
        for name in options.features.keys() - owners:
            raise InvalidValueError(
                f"storage.features names {name!r}, which has no table of its own; "
                f"{suggest(name, owners)}"
            )
        shared = []
        for name, table in behind:
            tiers = options.features.get(name, options.tiers)
            if tiers:
                table._store_in(tier.build(spill) for tier in tiers)
            if all(tier.kind == "device" for tier in tiers):
                shared.append(table)
        self._budget = (
            Budget(shared, Memory(options.memory), Disk(spill)) if options.memory else None
        )
        self.spiller = Spiller(shared if watched else [], Disk(spill))
        self._reads = [
            (model.features.index(read.feature), table)
            for read in model.reads()
            for table in _tables_of(read.lookup)
        ]

    def keep(self) -> None:
        """Spills rows until the tables fit. Call it after each load, step or scored batch."""
        (self._budget or self.spiller).keep()

    def kept(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """As `ahead`, with the tables made to fit before each batch."""
        for batch in self.ahead(batches):
            self.keep()
            yield batch

    def ahead(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, while the disk is reading the rows of the next."""
        held: list[Batch] = []
        for coming in batches:
            on_disk = [read for read in self._reads if isinstance(read[1].storage[-1], Disk)]
            for feature, table in on_disk:
                table.prefetch(coming.bag(feature)[0])
            held.append(coming)
            if len(held) > bool(on_disk):
                yield held.pop(0)
        yield from held


def _tables_of(lookup: object) -> Iterable[lt.Table]:
    return [lookup] if isinstance(lookup, lt.Table) else lt.tables(lookup).values()


def _if_writable(folder: str | None) -> str | None:
    return folder if folder and os.access(folder, os.W_OK) else None


def _scratch_folder(run: PathLike) -> str:
    """The run's own, unless it is at a URL or may only be read."""
    system, path = locate(run)
    usable = not system and (os.access(path, os.W_OK) or not os.path.exists(path))
    return path if usable else tempfile.gettempdir()
