"""A run's side tables and histories: filled as it starts, and looked up as its rows are read."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.batch import Batch
from longtail.data.context import events
from longtail.data.context.completion import Completion, Stores
from longtail.data.context.events import EventFile
from longtail.data.context.records import RecordTable
from longtail.data.context.sides import Side
from longtail.data.context.spec import HISTORY, Join
from longtail.data.context.store import CATALOGUE, ContextStore, events_in
from longtail.data.inference.joining import Joining
from longtail.data.options import DataOptions
from longtail.data.source import Data, Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run import context as saved
from longtail.run.folder import RunFolder
from longtail.urls import redacted

Say = Callable[[str], None]
Completing = Callable[[Batch], Batch] | None


def side_tables(
    config: RunConfig, earlier: RunConfig | None, frames: Sequence[Data], say: Say
) -> Iterator[Joining]:
    """Opens each table to join. One of a warm start's that is gone is taken as that stored it."""
    stored = list(zip(earlier.data.join, earlier.data.joined, strict=True)) if earlier else []
    left = list(frames)
    for table in config.data.join:
        data = table.path or (left.pop(0) if left else None)
        place = next((n for n, (other, _) in enumerate(stored) if other == table), None)
        if place is not None and (data is None or table.is_gone):
            name = redacted(table.path or "The joined frame")
            say(f"{name} is gone, so the warm start's copy of it is used")
            yield table, stored.pop(place)[1]
        elif data is None:
            raise InvalidValueError(
                "a table in data.join has no path; give it one, or pass the frame"
            )
        else:
            join = None if place is None else stored[place][1]
            yield table, table.open(data, join, skip_bad_rows=config.data.skip_bad_rows)


def filled_store(
    config: ResolvedConfig, sides: Sequence[Side | Join], earlier: ResolvedConfig | None
) -> ContextStore:
    """Makes a new run's store, from its side tables and from what a warm start has."""
    store = saved.new_store(config, config.storage, reads=config.is_online)
    inherited: dict[str, RecordTable] = {}
    listed = earlier and earlier.context.catalogue and earlier.data.item == config.data.item
    if store.catalogue and config.warm_start and listed:
        saved.load(RunFolder(config.warm_start).context, {CATALOGUE: store.catalogue.table})
    for number, side in enumerate(sides):
        if isinstance(side, Side):
            store.sides[number] = store.encoded(number, side, later_wins=config.is_online)
            continue
        assert earlier
        place = next(n for n, one in enumerate(earlier.data.joined) if one is side)
        was, now = (
            (each.context.joins[n], list(each.context.stored(each.spec)[n].features.items()))
            for each, n in ((earlier, place), (config, number))
        )
        if was != now:
            raise InvalidValueError(
                f"the features of the table on {side.key!r} have changed, so the warm start's copy "
                "of it will not do; name the table with --join"
            )
        inherited[f"join{place}"] = store.sides[number]
    if store.histories and _continues(config, earlier):
        inherited[HISTORY] = store.histories
    elif store.histories and earlier and earlier.context.history:
        message = (
            "the warm start has another user, item, time or first label, so its histories are "
            "left behind"
        )
        warnings.warn(message, LongtailWarning, stacklevel=2)
    if config.warm_start:
        saved.load(RunFolder(config.warm_start).context, inherited)
    return store


def _continues(config: ResolvedConfig, earlier: ResolvedConfig | None) -> bool:
    """Whether a warm start's histories are of the same kind of events, on the same clock."""

    def kind(data: DataOptions) -> tuple[object, ...]:
        clock = data.time if data.time_format == "number" else None  # All timestamps share one.
        return data.context.history is None, data.user, data.item, data.labels[:1], clock

    return bool(earlier and config.context.history and kind(config.data) == kind(earlier.data))


class Replay:
    """Completes the rows of data that has an end, each with the history of its own time.

    The stored histories have the whole run's events from its start on, so training never reads
    them. It reads each source's events from a file, and a warm start's from a copy of their own.
    """

    def __init__(self, config: ResolvedConfig, store: ContextStore) -> None:
        self.store, self._config = store, config
        self._earlier: dict[str, RecordTable] = {}
        self._files: dict[tuple[object, ...], EventFile] = {}

    @classmethod
    def start(
        cls, config: ResolvedConfig, sides: Sequence[Side | Join], earlier: ResolvedConfig | None
    ) -> Self:
        replay = cls(config, filled_store(config, sides, earlier))
        if config.warm_start and _continues(config, earlier):
            replay._load_earlier(RunFolder(config.warm_start).context)
        return replay

    @classmethod
    def resume(cls, config: ResolvedConfig, folder: RunFolder) -> Self:
        replay = cls(config, saved.new_store(config, config.storage, reads=False))
        saved.load(folder.context, replay.store.records)
        if folder.has_earlier_histories:
            replay._load_earlier(folder.earlier_histories)
        return replay

    def completing(self, plan: Completion, *sources: Source) -> Completing:
        """Makes what completes batches of `plan.spec`, whose rows see these sources' events."""
        if not plan.context:
            return None
        pasts = self.pasts(*sources if plan.clock else ())
        return functools.partial(plan.fill, stores=Stores(self.store.sides, pasts))

    def pasts(self, *sources: Source) -> list[events.Past]:
        """The events of any warm start, and of these sources."""
        return [*map(events.stored, self._earlier.values()), *map(self._events_in, sources)]

    def remember(self, *sources: Source) -> None:
        """Adds these sources' events to the stored histories."""
        for source in sources if self.store.histories else ():
            self.store.add_events(self._events_in(source))

    def save(self, folder: RunFolder) -> None:
        """Saves it as the run begins, in place of all that an earlier try left."""
        if self._earlier:
            saved.save(folder, self._earlier, folder.earlier_histories)
        if self.store.records:
            saved.keep_only(folder, [saved.save(folder, self.store.records)])

    def _events_in(self, source: Source) -> EventFile:
        inputs = (*source.names,) if source.files == source.names else (source,)
        if inputs not in self._files:
            config = self._config
            self._files[inputs] = events_in(source, config.context, config.data.targets)
        return self._files[inputs]

    def _load_earlier(self, place: str) -> None:
        assert self.store.histories
        self._earlier = {HISTORY: self.store.histories.empty_copy()}
        saved.load(place, self._earlier)
