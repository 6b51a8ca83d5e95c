"""An online run's data: its feed, and the config as resolved against the feed's first rows."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

from longtail.data.chunk import Chunk
from longtail.data.endless import Feed, Sampled, Stream
from longtail.data.follow import FolderFeed
from longtail.data.infer import Inference, resolve
from longtail.data.kafka import KafkaFeed
from longtail.data.labels import with_rates
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.training.config import RunConfig
from longtail.training.resolve import resolved

_MOST_ROWS, _ENOUGH_ROWS = 100_000, 1000
_SECONDS_FOR_MORE = 3.0


@contextlib.contextmanager
def open_feed(config: RunConfig) -> Iterator[Feed]:
    """The run's source, at its oldest row."""
    [place] = config.data.train
    if place.startswith("kafka://"):
        feed: Feed = KafkaFeed(place, config.online.kafka_config)
    else:
        feed = FolderFeed(place, config.data.reading)
    with contextlib.closing(feed):
        yield feed


def stream_of(feed: Feed, config: RunConfig) -> Stream:
    """The batches of a resolved config."""
    assert config.train.batch_size
    return Stream(
        feed,
        config.spec,
        config.data.targets,
        config.texts,
        batch_size=config.train.batch_size,
        wait=config.online.wait,
        skip_bad_rows=config.data.skip_bad_rows,
    )


def resolve_against(
    feed: Feed,
    config: RunConfig,
    earlier: RunConfig | None,
    say: Callable[[str], None],
) -> tuple[RunConfig, Inference]:
    """The resolved config, and what was inferred. Leaves the feed where the run starts."""
    oldest = feed.position()
    if config.online.start == "latest":
        feed.skip_to_the_end()
    start = feed.position()
    feed.seek(oldest)
    sample = _sample(feed, config, say)
    feed.seek(start)
    found = resolve(
        config.data.model_copy(update={"time": False}),
        config.data.open([Sampled(str(feed), sample)]),
        config.features,
        inherited := earlier.features if earlier else None,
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
    return resolved(config, None), found


def _sample(feed: Feed, config: RunConfig, say: Callable[[str], None]) -> list[Chunk]:
    """The rows that are there, or else those that come in the seconds after the first."""
    chunks: list[Chunk] = []
    rows, since, announced = 0, time.monotonic(), False
    while rows < _MOST_ROWS:
        if (chunk := feed.take(_MOST_ROWS - rows, None)) is not None:
            if not config.data.skip_bad_rows:
                chunk.malformed.refuse()
            since = since if rows else time.monotonic()
            chunks += [chunk] if len(chunk) else []
            rows += len(chunk)
            continue
        waited, patience = time.monotonic() - since, config.online.stop_when_idle
        idle = patience is not None and waited >= patience and feed.drained()
        if rows and (
            idle or waited > _SECONDS_FOR_MORE or (rows >= _ENOUGH_ROWS and feed.drained())
        ):
            break
        if idle:
            raise InvalidValueError(f"{feed} has no rows yet; there is nothing to train on")
        if not rows and not announced and waited > 1:
            say(f"Waiting for the first rows of {feed}, to infer the features from")
            announced = True
    return chunks
