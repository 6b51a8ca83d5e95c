"""Kafka topics of JSON messages, as a feed.

The partitions are assigned by hand, so the consumer is in no group's membership. No broker can
drop it or move its partitions, however long a checkpoint keeps it from polling.
"""

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from longtail.data.chunk import BadRows, Chunk
from longtail.data.formats.jsonl import parse_messages
from longtail.data.formats.reader import Columns
from longtail.data.streams.digests import Digests
from longtail.data.streams.kafka_cluster import KafkaCluster, Partition
from longtail.data.streams.stream import POLL_SECONDS
from longtail.errors import InvalidValueError

CONNECT_SECONDS = 15.0
REFRESH_SECONDS = 30.0  # Between looks for new partitions, and at the topics' ids.

_ANSWER_SECONDS = 2.0  # For a question that holds training up.
_BACKLOG_ROWS, _STRETCHES = 400_000, 20
_ROWS_AT_ONCE = 10_000
_FRAME_BYTES = 5  # A schema registry's: a zero, and the schema's number.
_START_ANEW = "start a new run with --warm-start from this one"

_Message = tuple[Partition, int, bytes]  # With its offset and its value.


class KafkaFeed:
    """Reads every partition of a URL's topics. Once it is made, it waits out any outage."""

    def __init__(self, url: str, properties: str | None = None) -> None:
        self._cluster = cluster = KafkaCluster(url, properties)
        self._consumer = cluster.consumer
        self._short = False  # Whether the last `take` got all that there was.
        try:
            first = partial(cluster.first_listing, CONNECT_SECONDS)
            self._listing, self._listed = cluster.retry(first, CONNECT_SECONDS), time.monotonic()
            self.seek([[*each, span.start] for each, span in self._spans(CONNECT_SECONDS).items()])
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return self._cluster.url

    def backlog(self, columns: Columns) -> Iterator[tuple[Chunk, float]]:
        """Read every message, or of long topics only evenly spaced stretches of each partition."""
        spans = self._spans()
        share = min(_BACKLOG_ROWS / max(sum(map(len, spans.values())), 1), 1)
        count = 1 if share == 1 else _STRETCHES
        for n in range(count):
            stretches = {
                each: span[len(span) * n // count :][: math.ceil(len(span) * share / count)]
                for each, span in spans.items()
            }
            yield from ((chunk, share) for chunk in self._read(stretches, columns))

    def prepare(self, columns: Sequence[str], optional: Collection[str], digests: Digests) -> None:
        pass  # Offsets tell messages apart, and any key may be left out.

    def take(self, rows: int, columns: Columns) -> Chunk | None:
        if self._short:
            self._short = False
            return None
        messages, lost, count = self._receive(rows)
        if not messages and not lost.count:
            return None
        self._short = count < rows
        chunk = _parsed(messages, columns)
        return replace(chunk, malformed=lost + chunk.malformed)

    def drained(self) -> bool:
        return self._ended.issuperset(self._listing.partitions)

    def position(self) -> Any:
        """For each partition: its topic, the topic's id or None, its number and its offset."""
        return [
            [topic, self._ids.get(topic), number, offset]
            for (topic, number), offset in self._offsets.items()
        ]

    def seek(self, position: Any) -> None:
        """Go to a position, in which the topics' ids may be left out."""
        self._offsets = {(topic, number): offset for topic, *_, number, offset in position}
        self._ids = {topic: known[0] for topic, *known, _, _ in position if any(known)}
        self._ended: set[Partition] = set()
        self._refused: set[Partition] = set()  # Those whose offset the broker does not have.
        self._assigned = self._short = False
        self._follow_listing()

    def skip_to_the_end(self) -> None:
        self.seek([[*each, span.stop] for each, span in self._spans().items()])

    def saved(self) -> None:
        if self._cluster.commits:
            # The checkpoint is the truth.
            with contextlib.suppress(self._cluster.kafka.KafkaException):
                self._consumer.commit(offsets=self._places(self._offsets), asynchronous=True)

    def close(self) -> None:
        self._cluster.close()

    def _spans(self, seconds: float = math.inf) -> dict[Partition, range]:
        cluster = self._cluster
        return {
            each: cluster.retry(partial(cluster.bounds, each, CONNECT_SECONDS), seconds)
            for each in self._listing.partitions
        }

    def _read(self, stretches: dict[Partition, range], columns: Columns) -> Iterator[Chunk]:
        self.seek([[*each, offsets.start] for each, offsets in stretches.items()])
        left = {each for each, offsets in stretches.items() if offsets}
        while left:
            messages = self._receive(_ROWS_AT_ONCE)[0]
            if wanted := [one for one in messages if one[1] in stretches.get(one[0], ())]:
                yield _parsed(wanted, columns)
            done = {p for p in left if p in self._ended or self._offsets[p] >= stretches[p].stop}
            self._consumer.pause(self._places(done))
            left -= done
        self._consumer.resume(self._consumer.assignment())

    def _receive(self, most: int) -> tuple[list[_Message], BadRows, int]:
        """The next messages, those that the broker no longer has, and how much it sent in all."""
        self._refresh()
        if not self._assigned:
            self._assign()
        messages, events = [], self._cluster.consume(most, POLL_SECONDS)
        for event in events:
            partition, offset = (event.topic(), event.partition()), event.offset()
            if (error := event.error()) is None:
                self._offsets[partition] = offset + 1
                self._ended.discard(partition)
                if value := event.value():  # A tombstone is no row.
                    messages.append((partition, offset, value))
            elif error.name() == "_PARTITION_EOF":
                # The marker that ends a transaction takes an offset too.
                self._offsets[partition] = max(offset, self._offsets[partition])
                self._ended.add(partition)
            else:
                self._ended.discard(partition)
                self._refused.add(partition)
        if self._cluster.trouble and self.drained():
            # Rows may be arriving unseen. After a new assignment, the ends are reported again.
            self._ended, self._assigned = set(), False
        return messages, sum(map(self._cross_gap, sorted(self._refused)), BadRows()), len(events)

    def _refresh(self) -> None:
        if time.monotonic() - self._listed > REFRESH_SECONDS:
            listing = self._cluster.try_once(partial(self._cluster.listing, _ANSWER_SECONDS))
            self._listed = time.monotonic()
            if listing and listing != self._listing:
                self._listing, self._assigned = listing, False
                self._follow_listing()

    def _follow_listing(self) -> None:
        """Takes on the topics and partitions that the position does not have."""
        self._ids = self._listing.ids | self._ids
        for partition in self._listing.partitions:
            self._offsets.setdefault(partition, 0)

    def _assign(self) -> None:
        for topic, found in self._listing.ids.items():
            if found != self._ids[topic]:
                raise InvalidValueError(
                    f"{self}: the topic {topic!r} was made anew, so the run's offsets do not fit "
                    f"it (its id was {self._ids[topic]}, and is {found}); {_START_ANEW}"
                )
        self._consumer.assign(self._places(self._listing.partitions))
        self._ended, self._refused, self._assigned = set(), set(), True

    def _places(self, partitions: Iterable[Partition]) -> list[Any]:
        place = self._cluster.kafka.TopicPartition
        return [place(*each, self._offsets[each]) for each in partitions]

    def _cross_gap(self, partition: Partition) -> BadRows:
        """Moves to the oldest offset that is left, if the broker answers, and counts the others."""
        span = self._cluster.try_once(partial(self._cluster.bounds, partition, _ANSWER_SECONDS))
        if span is None:
            return BadRows()
        offset, where = self._offsets[partition], _named(partition)
        if offset > span.stop:
            raise InvalidValueError(
                f"{where} ends at offset {span.stop:,}, but the run has read up to {offset:,}, so "
                f"the topic was made anew or cut short; {_START_ANEW}"
            )
        self._offsets[partition], self._assigned = max(offset, span.start), False
        if offset >= span.start:
            return BadRows()
        gone = (
            f"offsets {offset} to {span.start - 1}: the broker deleted them before they were read"
        )
        return BadRows(span.start - offset, (f"{where}, {gone}",))


def _parsed(messages: list[_Message], columns: Columns) -> Chunk:
    """Parse JSON, even in a schema registry's frame. Any other format in one is a bad row."""
    values, places, binary = [], [], []
    for partition, offset, value in messages:
        if value[0] == 0 and len(value) > _FRAME_BYTES:
            value = value[_FRAME_BYTES:].lstrip()
            if not value.startswith(b"{"):
                binary.append((partition, offset))
                continue
        values.append(value)
        places.append((partition, offset))
    chunk = parse_messages(values, columns, lambda n: _located(*places[n]))
    problems = (
        f"{_located(*place)} has a schema registry's frame around Avro or Protobuf, but only JSON "
        "is read; copy the topic to one of JSON"
        for place in binary
    )
    return replace(chunk, malformed=BadRows.of(len(binary), problems) + chunk.malformed)


def _named(partition: Partition) -> str:
    return "{}, partition {}".format(*partition)


def _located(partition: Partition, offset: int) -> str:
    return f"{_named(partition)}, offset {offset}"
