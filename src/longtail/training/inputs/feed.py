"""An online run's data: its feed, and the config as resolved against the rows that are there."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

from longtail.config.resolve import resolved
from longtail.config.run import RunConfig
from longtail.data.features import Cross, Feature, column_of
from longtail.data.inference.infer import Inference, resolve
from longtail.data.inference.labels import with_rates
from longtail.data.streams.baseline import MOST_ROWS, Baseline, StreamSample
from longtail.data.streams.folder import FolderFeed
from longtail.data.streams.kafka import KafkaFeed
from longtail.data.streams.stream import Feed, RawRowObserver, Stream
from longtail.data.streams.watch import ColumnMonitor
from longtail.errors import InvalidValueError, LongtailWarning

_ENOUGH_ROWS = 1000
_SECONDS_FOR_MORE = 3.0


@dataclasses.dataclass
class Input:
    """A feed, and for a new run what its rows were like when the features were guessed."""

    feed: Feed
    baseline: Baseline | None = None


@contextlib.contextmanager
def open_feed(config: RunConfig, say: Callable[[str], None]) -> Iterator[Input]:
    """The run's source, at its oldest row."""
    [place] = config.data.train
    if place.startswith("kafka://"):
        feed: Feed = KafkaFeed(place, config.online.kafka_config)
    else:
        feed = FolderFeed(place, config.data.reading, say)
    with contextlib.closing(feed):
        yield Input(feed)


def stream_of(source: Input, config: RunConfig, observer: RawRowObserver | None = None) -> Stream:
    """The batches of a resolved config."""
    assert config.train.batch_size
    return Stream(
        source.feed,
        config.spec,
        config.data.targets,
        config.texts,
        batch_size=config.train.batch_size,
        wait=config.online.wait,
        skip_bad_rows=config.data.skip_bad_rows,
        watch=ColumnMonitor(
            config.spec,
            source.baseline,
            [*config.data.ignore, *config.data.unused],
            names_new=not config.data.only,
        ),
        observer=observer,
    )


def resolve_against(
    source: Input,
    config: RunConfig,
    earlier: RunConfig | None,
    say: Callable[[str], None],
) -> tuple[RunConfig, Inference]:
    """The resolved config, and what was inferred. Leaves the feed where the run starts."""
    feed, inherited = source.feed, earlier.features if earlier else None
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
    source.baseline = sample.baseline(found.spec)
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
    return resolved(config, None), found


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
