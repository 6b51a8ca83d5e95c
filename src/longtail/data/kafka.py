"""Kafka topics of JSON messages, as a feed.

The partitions are assigned by hand, so the consumer is in no group's membership. No broker can
drop it or move its partitions, however long a checkpoint keeps it from polling.
"""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from longtail.data.chunk import BadRows, Chunk
from longtail.data.endless import POLL_SECONDS
from longtail.data.jsonl import parse_messages
from longtail.data.kafka_settings import client, read_settings
from longtail.data.reader import Columns
from longtail.data.settings import suggest
from longtail.data.trails import Trails
from longtail.errors import InvalidValueError, LongtailWarning, StorageError

CONNECT_SECONDS = 15.0
REFRESH_SECONDS = 30.0  # Between looks for new partitions.

_BACKLOG_ROWS, _STRETCHES = 400_000, 20
_ROWS_AT_ONCE = 10_000

_Partition = tuple[str, int]


class KafkaFeed:
    """Every partition of a URL's topics. See `read_settings` for the arguments."""

    def __init__(self, url: str, properties: str | None = None) -> None:
        self._topics, settings, self._commits = read_settings(url, properties)
        self._url, self._kafka = url, client()
        self._trouble, self._warned = "", False  # The client's latest complaint.
        self._consumer = self._connect(settings)
        self._short = False  # Whether the last `take` got all that there was.
        self._offsets: dict[_Partition, int] = {}
        self._ended: set[_Partition] = set()
        self._assigned = False
        try:
            with self._reporting():
                self._partitions = self._list_partitions(CONNECT_SECONDS)
                self._offsets = {each: self._bounds(each)[0] for each in self._partitions}
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return self._url

    def backlog(self, columns: Columns) -> Iterator[tuple[Chunk, float]]:
        """Of long topics, only evenly spaced stretches of each partition."""
        with self._reporting():
            spans = {each: range(*self._bounds(each)) for each in self._partitions}
            share = min(_BACKLOG_ROWS / max(sum(map(len, spans.values())), 1), 1)
            count = 1 if share == 1 else _STRETCHES
            for n in range(count):
                stretches = {
                    each: span[len(span) * n // count :][: math.ceil(len(span) * share / count)]
                    for each, span in spans.items()
                }
                yield from ((chunk, share) for chunk in self._read(stretches, columns))

    def prepare(self, columns: Sequence[str], optional: Collection[str], trails: Trails) -> None:
        pass  # Offsets tell messages apart, and any key may be left out.

    def take(self, rows: int, columns: Columns) -> Chunk | None:
        if self._short:
            self._short = False
            return None
        with self._reporting():
            self._keep_assigned()
            arrived = self._consumer.consume(rows, POLL_SECONDS)
            values, places, lost = self._sort_out(arrived)
        self._warn_of_an_outage(over=bool(arrived))
        if not values and not lost.count:
            return None
        self._short = len(arrived) < rows
        chunk = _parsed(values, places, columns)
        return replace(chunk, malformed=lost + chunk.malformed)

    def drained(self) -> bool:
        return self._ended.issuperset(self._partitions)

    def position(self) -> Any:
        return [[topic, number, offset] for (topic, number), offset in self._offsets.items()]

    def seek(self, position: Any) -> None:
        self._offsets = {(topic, number): offset for topic, number, offset in position}
        self._ended, self._assigned, self._short = set(), False, False

    def skip_to_the_end(self) -> None:
        with self._reporting():
            self.seek([[*each, self._bounds(each)[1]] for each in self._partitions])

    def saved(self) -> None:
        if self._commits:
            with contextlib.suppress(self._kafka.KafkaException):  # The checkpoint is the truth.
                self._consumer.commit(offsets=self._places(self._offsets), asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _read(self, stretches: dict[_Partition, range], columns: Columns) -> Iterator[Chunk]:
        self.seek([[*each, offsets.start] for each, offsets in stretches.items()])
        left = {each for each, offsets in stretches.items() if offsets}
        while left:
            self._keep_assigned()
            arrived = self._consumer.consume(_ROWS_AT_ONCE, POLL_SECONDS)
            self._warn_of_an_outage(over=bool(arrived))
            values, places, _ = self._sort_out(arrived)
            if wanted := [n for n, at in enumerate(places) if at[2] in stretches.get(at[:2], ())]:
                yield _parsed([values[n] for n in wanted], [places[n] for n in wanted], columns)
            done = {p for p in left if p in self._ended or self._offsets[p] >= stretches[p].stop}
            self._consumer.pause(self._places(done))
            left -= done
        self._consumer.resume(self._consumer.assignment())

    def _connect(self, settings: dict[str, str]) -> Any:
        silent = logging.Logger("librdkafka")  # What matters of its log also comes to `error_cb`.
        silent.addHandler(logging.NullHandler())
        try:
            return self._kafka.Consumer(settings, logger=silent, error_cb=self._hear)
        except self._kafka.KafkaException as error:
            raise InvalidValueError(f"online.kafka_config: {error.args[0].str()}") from None

    def _hear(self, error: Any) -> None:
        if error.code() != self._kafka.KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()

    def _warn_of_an_outage(self, *, over: bool) -> None:
        if over:
            self._trouble, self._warned = "", False
        elif self._trouble and not self._warned:
            self._warned = True
            message = f"{self}: {self._trouble}; training waits, and the client tries again"
            warnings.warn(message, LongtailWarning, stacklevel=2)

    def _list_partitions(self, seconds: float) -> list[_Partition]:
        found = []
        for topic in self._topics:
            about = self._consumer.list_topics(topic, timeout=seconds).topics[topic]
            if about.error and about.error.code() == self._kafka.KafkaError.UNKNOWN_TOPIC_OR_PART:
                known = self._consumer.list_topics(timeout=seconds).topics.keys() - {topic}
                hint = suggest(topic, sorted(known)) if known else "create it"
                raise InvalidValueError(f"{self}: there is no topic {topic!r}; {hint}")
            if about.error:
                raise self._kafka.KafkaException(about.error)
            found += [(topic, number) for number in sorted(about.partitions)]
        self._listed = time.monotonic()
        return found

    def _bounds(self, partition: _Partition) -> tuple[int, int]:
        """Its oldest offset, and the one after its newest."""
        place = self._kafka.TopicPartition(*partition)
        low, high = self._consumer.get_watermark_offsets(place, timeout=CONNECT_SECONDS)
        return low, high

    def _keep_assigned(self) -> None:
        if time.monotonic() - self._listed > REFRESH_SECONDS:
            self._listed = time.monotonic()
            with contextlib.suppress(self._kafka.KafkaException):  # An outage; look again later.
                self._partitions = self._list_partitions(0.5)
        for partition in self._partitions:
            if partition not in self._offsets:
                self._offsets[partition], self._assigned = self._bounds(partition)[0], False
        if not self._assigned:
            self._consumer.assign(self._places(self._partitions))
            self._ended, self._assigned = set(), True

    def _places(self, partitions: Iterable[_Partition]) -> list[Any]:
        return [self._kafka.TopicPartition(*each, self._offsets[each]) for each in partitions]

    def _sort_out(self, arrived: list[Any]) -> tuple[list[bytes], list[tuple[Any, ...]], BadRows]:
        """The messages' values and places, and the messages that the broker no longer has."""
        values, places, lost, codes = [], [], BadRows(), self._kafka.KafkaError
        for message in arrived:
            partition, error = (message.topic(), message.partition()), message.error()
            if error is None:
                self._offsets[partition] = message.offset() + 1
                self._ended.discard(partition)
                if value := message.value():  # A tombstone is no row.
                    values.append(value)
                    places.append((*partition, message.offset()))
            elif error.code() == codes._PARTITION_EOF:
                self._ended.add(partition)
            elif error.code() in (codes._AUTO_OFFSET_RESET, codes.OFFSET_OUT_OF_RANGE):
                lost += self._cross_gap(partition)
            elif error.code() != codes._MAX_POLL_EXCEEDED and not error.retriable():
                raise self._kafka.KafkaException(error)
        return values, places, lost

    def _cross_gap(self, partition: _Partition) -> BadRows:
        offset, (low, high) = self._offsets[partition], self._bounds(partition)
        where = "{}, partition {}".format(*partition)
        if offset > high:
            raise InvalidValueError(
                f"{where} ends at offset {high:,}, but the run has read up to {offset:,}, so the "
                "topic was made anew; start a new run with --warm-start from this one"
            )
        self._offsets[partition], self._assigned = max(offset, low), False
        if offset >= low:
            return BadRows()
        gone = (
            f"{where}, offsets {offset} to {low - 1}: the broker deleted them before they were read"
        )
        return BadRows(low - offset, (gone,))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._kafka.KafkaException as error:
            self._consumer.poll(0)  # Brings the cause to `_hear`.
            raise StorageError(
                f"cannot read {self}: {self._trouble or error.args[0].str()}; check the address, "
                "and any settings that the cluster needs in online.kafka_config"
            ) from None


def _parsed(values: list[bytes], places: list[tuple[Any, ...]], columns: Columns) -> Chunk:
    return parse_messages(
        values, columns, lambda n: "{}, partition {}, offset {}".format(*places[n])
    )
