"""An online run's side tables and histories, which follow their files and its stream."""

import dataclasses
import time
import warnings

from longtail import files
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.batch import Batch
from longtail.data.context.events import EventBatch
from longtail.data.context.store import LEAST_KEPT, ContextStore
from longtail.data.formats.places import expand
from longtail.errors import InvalidValueError, LongtailError, LongtailWarning
from longtail.run import context as saved
from longtail.run.folder import RunFolder
from longtail.urls import redacted

_SECONDS_PER_LOOK = 0.5
_TIME_SHARE = 0.1  # Of the run's time, at most this much goes on reading side tables again.

Stamps = tuple[object, ...]


class LiveContext:
    """Keeps the store up to date. Only the leader has one.

    Args:
        stamps: of each side table's files, from before they were read; none if that is not known.
    """

    def __init__(self, config: ResolvedConfig, store: ContextStore, stamps: list[Stamps]) -> None:
        self.store, self._config, self._plan = store, config, config.completion
        self._read: list[Stamps | None] = [*stamps] or [None] * len(store.sides)
        self._seen, self._next_look = [*self._read], 0.0
        self._versions: list[int] = []  # Those that the last two checkpoints need.
        self._unsaved = True

    def complete(self, batch: Batch) -> Batch:
        """Completes the stream's next rows, and then adds their events to the histories."""
        stores = self.store.stores
        if not self.store.histories:
            return self._plan.fill(batch, stores)
        fresh = EventBatch(self._plan.happened(batch, self._config.data.targets))
        whole = self._plan.fill(batch, stores._replace(pasts=[*stores.pasts, fresh]))
        self.store.add_events(fresh)
        self._unsaved = True
        return dataclasses.replace(whole, times=None)

    def follow(self, *, now: bool = False) -> bool:
        """Reads each side table that has changed and then lain still. Tells if any row changed.

        Args:
            now: do not wait to see whether it lies still.
        """
        if (start := time.monotonic()) < self._next_look and not now:
            return False
        changed, stamps = False, stamps_of(self._config)
        for number, stamp in enumerate(stamps):
            if stamp != self._read[number] and (now or stamp == self._seen[number]):
                self._read[number] = stamp
                changed |= self._refresh(number)
        self._seen, end = [*stamps], time.monotonic()
        self._next_look = end + max(_SECONDS_PER_LOOK, (end - start) / _TIME_SHARE)
        self._unsaved |= changed
        return changed

    def save(self, folder: RunFolder) -> int:
        """Saves any changes, and returns the version that the next checkpoint goes with."""
        version = saved.save(folder, self.store.records) if self._unsaved else self._versions[-1]
        self._versions, self._unsaved = [*self._versions[-1:], version], False
        return version

    def prune(self, folder: RunFolder) -> None:
        """Deletes the versions that are needless once that checkpoint is whole."""
        saved.keep_only(folder, self._versions)

    def load(self, folder: RunFolder, version: int) -> None:
        saved.load(folder.context, self.store.records, version)
        self._versions, self._unsaved = [version], False

    def _refresh(self, number: int) -> bool:
        store, data = self.store, self._config.data
        if (path := (table := data.join[number]).path) is None:
            return False
        try:
            side = store.side(number, table, path, skip_bad_rows=data.skip_bad_rows)
            newer = store.encoded(number, side, later_wins=True)
            kept = store.kept_share(number, newer)
            if kept < LEAST_KEPT and not self._config.publish.anyway:
                raise InvalidValueError(
                    f"it has only {kept:.0%} of the keys that it had; --publish-anyway overrides"
                )
        except (LongtailError, OSError) as error:
            message = f"the stored rows of {redacted(path)} stay as they are for now: {error}"
            warnings.warn(message, LongtailWarning, stacklevel=2)
            return False
        return store.sides[number].become(newer)


def stamps_of(config: RunConfig) -> list[Stamps]:
    """For each side table, what changes whenever its files do."""
    return [_stamps(table.path) for table in config.data.join]


def _stamps(path: str | None) -> Stamps:
    try:
        return tuple((one.path, files.status(one.path)) for one in expand(path)) if path else ()
    except (LongtailError, OSError):
        return ()
