"""Data that has no end: opens the feed, and resolves the config against its rows so far."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from longtail.config.resolve import resolved, with_negatives
from longtail.config.resume import with_free_changes, with_urls_of
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.config.statistics import with_statistics
from longtail.data.batch import Batch
from longtail.data.census import Census, Sketch, row_hashes
from longtail.data.context.spec import ContextSpec, Join
from longtail.data.context.store import ContextStore
from longtail.data.features import Cross, Feature, column_of
from longtail.data.inference.infer import Inference, resolve
from longtail.data.inference.joining import Joining
from longtail.data.inference.labels import with_rates
from longtail.data.streams.baseline import MOST_ROWS, Baseline, StreamSample
from longtail.data.streams.folder import FolderFeed
from longtail.data.streams.kafka import KafkaFeed
from longtail.data.streams.stream import Feed, RawRowObserver, Stream
from longtail.data.streams.watch import ColumnMonitor
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.models.history import HistoryOptions
from longtail.run.context import new_store
from longtail.run.fingerprints import Fingerprint
from longtail.run.folder import RunFolder
from longtail.run.start import RunStart, Split
from longtail.settings import WITH_SECRETS
from longtail.training.inputs.context import filled_store, side_tables
from longtail.training.inputs.lineage import Lineage
from longtail.training.inputs.live import LiveContext, stamps_of
from longtail.training.launcher import Launch

_NO_LINEAGE = Lineage()
_ENOUGH_ROWS = 1000
_SECONDS_FOR_MORE = 3.0


@dataclasses.dataclass
class FeedData:
    """An online run's data. Only the leader has the `feed`.

    Attributes:
        baseline: for a new run, what the rows were like when the features were inferred.
        live: on the leader, what keeps any side tables and histories up to date.
        repeats: whether a new run's warm start may have learned many of the feed's rows.
        census: on the leader, of the rows that have been learned.
        kept: the sketches in the run's folder.
    """

    config: ResolvedConfig
    feed: Feed | None
    found: Inference | None = None
    baseline: Baseline | None = None
    repeats: bool = False
    census: Census = dataclasses.field(default_factory=Census)
    kept: dict[str, Sketch] = dataclasses.field(default_factory=dict)
    live: LiveContext | None = None
    files: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)
    split: Split = dataclasses.field(default_factory=Split)

    @classmethod
    def start(cls, config: RunConfig, source: ResolvedConfig | None, launch: Launch) -> Self:
        feed, say = _leaders_feed(config, launch), launch.progress.say

        def begin() -> Any:
            if feed is None:
                return None
            stamps = stamps_of(config)
            tables = list(side_tables(config, source, launch.frames.join, say))
            lineage = Lineage.of(config, source)
            data = cls(*infer_from(feed, config, source, say, tables, lineage))
            reading = data.config.completion.spec, data.config.data.targets
            data.go_on_from(lineage.sketches(data.census.sketch, *reading))
            if data.found and data.config.context:
                store = filled_store(data.config, data.found.sides, source)
                data.live = LiveContext(data.config, store, stamps)
            return data

        own: Self | None = launch.ranks.run_on_all(begin)
        shared = launch.ranks.gather(own and own.config.model_dump_json(context=WITH_SECRETS))[0]
        assert shared
        repeats = launch.ranks.gather(bool(own and own.repeats))[0]
        return own or cls(ResolvedConfig.model_validate_json(shared), None, repeats=repeats)

    @classmethod
    def resume(cls, config: RunConfig, start: RunStart, launch: Launch) -> Self:
        stored = with_free_changes(start.config, config)
        data = cls(stored, _leaders_feed(config, launch))
        data.go_on_from(launch.folder.read_sketches())
        if data.feed and stored.context:
            whole = with_urls_of(config, stored)
            data.live = LiveContext(whole, new_store(stored, stored.storage), [])
        return data

    @functools.cached_property
    def store(self) -> ContextStore:
        if self.live or not self.config.data.is_events:
            return self.live.store if self.live else ContextStore(self.config.spec, ContextSpec())
        return new_store(self.config, self.config.storage)  # For a copy of the leader's.

    def save_context(self, folder: RunFolder) -> None:
        pass

    def met_again(self) -> tuple[()] | None:
        return None if self.repeats else ()

    def describe_validation(self) -> None:
        return None

    def sketches(self) -> dict[str, Sketch]:
        self.go_on_from(self.kept | {"own": self.census.sketch})  # In one piece from now on.
        return self.kept if self.feed else {}

    def go_on_from(self, sketches: dict[str, Sketch]) -> None:
        self.kept, self.census = sketches, Census(earlier=sketches.get("own"))

    def stream(self, observer: RawRowObserver | None = None) -> Stream | None:
        """Makes the stream that batches the feed's rows. Ranks other than the leader get None."""
        config, data = self.config, self.config.data
        if self.feed is None:
            return None
        unread, spec = [*data.ignore, *data.unused], config.completion.spec
        return Stream(
            self.feed,
            spec,
            data.targets,
            config.texts,
            batch_size=config.train.batch_size,
            wait=config.online.wait,
            skip_bad_rows=data.skip_bad_rows,
            watch=ColumnMonitor(spec, self.baseline, unread, names_new=not data.only),
            observer=observer,
            complete=self._complete,
        )

    def _complete(self, batch: Batch) -> Batch:
        config = self.config
        self.census.add(0, row_hashes(batch, config.completion.spec, config.data.targets))
        return self.live.complete(batch) if self.live else batch


def open_feed(config: RunConfig, say: Callable[[str], None]) -> Feed:
    """Opens the run's source, at its oldest row."""
    [place] = config.data.train
    if place.startswith("kafka://"):
        return KafkaFeed(place, config.online.kafka_config)
    return FolderFeed(place, config.data.reading, say)


def _leaders_feed(config: RunConfig, launch: Launch) -> Feed | None:
    if not launch.ranks.leads:
        return None
    return launch.cleanup.enter_context(contextlib.closing(open_feed(config, launch.progress.say)))


def infer_from(
    feed: Feed,
    config: RunConfig,
    earlier: RunConfig | None,
    say: Callable[[str], None],
    tables: Sequence[Joining] = (),
    lineage: Lineage = _NO_LINEAGE,
) -> tuple[ResolvedConfig, Feed, Inference, Baseline, bool]:
    """Infers the features from a feed's rows, and leaves it where the run starts."""
    inherited = earlier.features if earlier else None
    oldest = feed.position()
    if config.online.start == "latest":
        feed.skip_to_the_end()
    start = feed.position()
    needed = [*config.data.targets.columns, *_columns_of({**(inherited or {}), **config.features})]
    needed += [name for name in (config.data.user, config.data.item) if name]
    needed += lineage.columns
    for table, side in tables:  # Any of their columns may be a key.
        needed += (
            [table.key] if table.key else [side.key] if isinstance(side, Join) else side.columns
        )
    seeks_time = config.data.has_history and config.data.time is None
    ignore, only = config.data.ignore, () if seeks_time else config.data.only
    sample = StreamSample(str(feed), ignore, needed, only)
    for chunk, share in feed.backlog(sample.pick):
        sample.add(chunk, share)
    sample.trim()
    if sample.rows < _ENOUGH_ROWS:
        feed.seek(oldest)
        sample = StreamSample(str(feed), ignore, needed, only)
        _wait_for_rows(feed, sample, config, say)
    if isinstance(feed, FolderFeed):
        feed.reading = feed.reading.model_copy(update=sample.found)
    feed.seek(start)
    found = resolve(
        config.data if config.data.has_history else config.data.model_copy(update={"time": False}),
        config.data.open([sample]),
        config.features,
        inherited,
        ends=False,
        optional=earlier.data.columns if earlier else (),
        tables=tables,
        attends=isinstance(config.model, HistoryOptions),
    )
    settled = {*(inherited or ()), *(n for n, each in config.features.items() if each.fitted)}
    if found.spec.features.keys() - settled and (rows := len(found.sample)) < _ENOUGH_ROWS:
        warnings.warn(
            f"the features were fitted to only {rows:,} rows, and stay so for the whole run; start "
            "with more rows, with --warm-start, or with the [features] of another run's config",
            LongtailWarning,
            stacklevel=2,
        )
    data = with_rates(found.options, found.sample)
    config = config.model_copy(update={"data": data, "features": found.spec.features})
    config = with_negatives(config, found.sample)
    whole = resolved(with_statistics(config, found.sample, earlier), None)
    repeats = bool(earlier and whole.tables.statistics) and config.online.start != "latest"
    repeats = repeats and lineage.may_meet(config.data.open([sample]), sample.total)
    return whole, feed, found, sample.baseline(whole.completion.spec), repeats


def _columns_of(features: Mapping[str, Feature]) -> Iterator[str]:
    for name, feature in features.items():
        yield from feature.columns if isinstance(feature, Cross) else [column_of(name, feature)]
        yield from filter(None, [getattr(feature, "weights", None)])


def _wait_for_rows(
    feed: Feed, sample: StreamSample, config: RunConfig, say: Callable[[str], None]
) -> None:
    """Add the few rows that are there, and those that come in the seconds after the first."""
    rows, since, announced, skipped = 0, time.monotonic(), False, ""
    while rows < MOST_ROWS:
        if (chunk := feed.take(MOST_ROWS - rows, sample.pick)) is not None:
            if not config.data.skip_bad_rows:
                chunk.malformed.refuse()
            if chunk.malformed.count and not skipped:
                skipped = f" (skipping {chunk.malformed.examples[0]})"
            since = since if rows else time.monotonic()
            sample.add(chunk)
            rows += len(chunk)
            continue
        waited, patience = time.monotonic() - since, config.online.stop_when_idle
        idle = patience is not None and waited >= patience and feed.drained()
        if rows and (
            idle or waited > _SECONDS_FOR_MORE or (rows >= _ENOUGH_ROWS and feed.drained())
        ):
            break
        if idle:
            raise InvalidValueError(
                f"{feed} has no rows yet; there is nothing to train on{skipped}"
            )
        if not rows and not announced and waited > 1:
            say(f"Waiting for the first rows of {feed}, to infer the features from{skipped}")
            announced = True
