"""Data that has no end: opens the feed, and resolves the config against its rows so far."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Self

from longtail.config.resolve import resolved
from longtail.config.resume import with_free_changes
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.census import Sketch
from longtail.data.features import Cross, Feature, column_of
from longtail.data.inference.infer import Inference, resolve
from longtail.data.inference.labels import with_rates
from longtail.data.streams.baseline import MOST_ROWS, Baseline, StreamSample
from longtail.data.streams.folder import FolderFeed
from longtail.data.streams.kafka import KafkaFeed
from longtail.data.streams.stream import Feed, RawRowObserver, Stream
from longtail.data.streams.watch import ColumnMonitor
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run.fingerprints import Fingerprint
from longtail.run.start import RunStart, Split
from longtail.settings import WITH_SECRETS
from longtail.training.launcher import Launch

_ENOUGH_ROWS = 1000
_SECONDS_FOR_MORE = 3.0


@dataclasses.dataclass
class FeedData:
    """An online run's data. Only the leader has the `feed`.

    Attributes:
        baseline: for a new run, what the rows were like when the features were inferred.
    """

    config: ResolvedConfig
    feed: Feed | None
    found: Inference | None = None
    baseline: Baseline | None = None
    files: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)
    split: Split = dataclasses.field(default_factory=Split)

    @classmethod
    def start(cls, config: RunConfig, source: ResolvedConfig | None, launch: Launch) -> Self:
        feed, say = _leaders_feed(config, launch), launch.progress.say
        own = launch.ranks.run_on_all(
            lambda: cls(*infer_from(feed, config, source, say)) if feed else None
        )
        shared = launch.ranks.gather(own and own.config.model_dump_json(context=WITH_SECRETS))[0]
        assert shared
        return own or cls(ResolvedConfig.model_validate_json(shared), None)

    @classmethod
    def resume(cls, config: RunConfig, start: RunStart, launch: Launch) -> Self:
        return cls(with_free_changes(start.config, config), _leaders_feed(config, launch))

    def describe_validation(self) -> None:
        return None

    def sketches(self) -> dict[str, Sketch]:
        return {}

    def stream(self, observer: RawRowObserver | None = None) -> Stream | None:
        """Makes the stream that batches the feed's rows. Ranks other than the leader get None."""
        config, data = self.config, self.config.data
        if self.feed is None:
            return None
        unread = [*data.ignore, *data.unused]
        return Stream(
            self.feed,
            config.spec,
            data.targets,
            config.texts,
            batch_size=config.train.batch_size,
            wait=config.online.wait,
            skip_bad_rows=data.skip_bad_rows,
            watch=ColumnMonitor(config.spec, self.baseline, unread, names_new=not data.only),
            observer=observer,
        )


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
    feed: Feed, config: RunConfig, earlier: RunConfig | None, say: Callable[[str], None]
) -> tuple[ResolvedConfig, Feed, Inference, Baseline]:
    """Infers the features from a feed's rows, and leaves it where the run starts."""
    inherited = earlier.features if earlier else None
    oldest = feed.position()
    if config.online.start == "latest":
        feed.skip_to_the_end()
    start = feed.position()
    needed = [*config.data.targets.columns, *_columns_of({**(inherited or {}), **config.features})]
    sample = StreamSample(str(feed), config.data.ignore, needed, config.data.only)
    for chunk, share in feed.backlog(sample.pick):
        sample.add(chunk, share)
    sample.trim()
    if sample.rows < _ENOUGH_ROWS:
        feed.seek(oldest)
        sample = StreamSample(str(feed), config.data.ignore, needed, config.data.only)
        _wait_for_rows(feed, sample, config, say)
    feed.seek(start)
    found = resolve(
        config.data.model_copy(update={"time": False}),
        config.data.open([sample]),
        config.features,
        inherited,
        ends=False,
        optional=earlier.data.columns if earlier else (),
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
    return resolved(config, None), feed, found, sample.baseline(found.spec)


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
