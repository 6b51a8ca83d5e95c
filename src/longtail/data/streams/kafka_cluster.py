"""A connection to Kafka: its settings, and which of its errors are worth waiting out."""

import contextlib
import logging
import math
import re
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from longtail import files
from longtail.errors import InvalidValueError, LongtailWarning, StorageError
from longtail.wording import suggest

_URL = re.compile(r"kafka://([^/@?\s]+)/([\w.-]+(?:,[\w.-]+)*)/?", re.ASCII)
_USUAL = {"group.id": "longtail", "fetch.wait.max.ms": "100", "fetch.queue.backoff.ms": "100"}
_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
    "auto.offset.reset": "error",
    "allow.auto.create.topics": "false",
}
Partition = tuple[str, int]
T = TypeVar("T")

_PAUSE_SECONDS = 0.1
_NO_ID = "A" * 22  # Zero in base64, from a broker that is too old to have ids.
_OF_OFFSETS = "_PARTITION_EOF", "_AUTO_OFFSET_RESET", "OFFSET_OUT_OF_RANGE"
_DAMAGED = "repair the topic, or start a new run with --warm-start and online.start=latest"
_UNSUPPORTED = "the broker and confluent-kafka do not suit each other; upgrade the older one"
# The errors that no waiting mends, each with its way out. The client tries again after any other.
_PERMANENT = {
    "TOPIC_AUTHORIZATION_FAILED": "let this user read the topic",
    "GROUP_AUTHORIZATION_FAILED": "let this user read the group, or remove group.id",
    "TOPIC_EXCEPTION": "check the topic's name",
    "MSG_SIZE_TOO_LARGE": "raise fetch.max.bytes in online.kafka_config",
    **dict.fromkeys(["INVALID_MSG", "_BAD_MSG", "_BAD_COMPRESSION"], _DAMAGED),
    **dict.fromkeys(
        ["UNSUPPORTED_VERSION", "UNSUPPORTED_COMPRESSION_TYPE", "_NOT_IMPLEMENTED"], _UNSUPPORTED
    ),
}


class KafkaSettings(NamedTuple):
    """`commits` is whether the user named a group, to which saved offsets are then committed."""

    topics: list[str]
    properties: dict[str, str]
    commits: bool


def read_settings(url: str, file: str | None) -> KafkaSettings:
    """From `kafka://HOST:PORT[,HOST:PORT]/TOPIC[,TOPIC]`, and a file of properties."""
    if not (parts := _URL.fullmatch(url)):
        raise InvalidValueError(
            "a Kafka source is written kafka://HOST:PORT/TOPIC, with commas between several "
            "brokers or topics; credentials go in the file that online.kafka_config names"
        )
    given = _read_properties(file) if file else {}
    properties = _USUAL | given | _FIXED | {"bootstrap.servers": parts[1]}
    return KafkaSettings(list(dict.fromkeys(parts[2].split(","))), properties, "group.id" in given)


def client() -> Any:
    """Imports `confluent_kafka`, or says how to install it."""
    try:
        import confluent_kafka.admin
    except ImportError:
        raise InvalidValueError(
            "reading from Kafka needs its client: pip install confluent-kafka"
        ) from None
    return confluent_kafka


def _read_properties(path: str) -> dict[str, str]:
    """Lines of `key=value`, as Kafka's own tools take them."""
    with files.reporting("read", path), files.opened(path) as file:
        lines = file.read().decode("utf-8-sig", errors="replace").splitlines()
    properties = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        key, equals, value = map(str.strip, line.partition("="))
        if not line or line.startswith(("#", "!")):
            continue
        if not equals:
            raise InvalidValueError(f"{path}, line {number} is not key=value")
        if _FIXED.get(key, value) != value:
            raise InvalidValueError(
                f"{path}, line {number}: Longtail keeps its offsets itself, and needs "
                f"{key}={_FIXED[key]}; remove the line"
            )
        properties[key] = value
    return properties


class Listing(NamedTuple):
    """The topics' partitions, and the id of each topic for which the cluster tells one."""

    partitions: list[Partition]
    ids: dict[str, str]


class KafkaCluster:
    """The brokers and topics of a URL. See `read_settings` for the arguments.

    Attributes:
        commits: whether the user named a group.
        trouble: the client's latest complaint, until messages flow again.
    """

    def __init__(self, url: str, properties: str | None) -> None:
        self._topics, settings, self.commits = read_settings(url, properties)
        self.url, self.kafka = url, client()
        self.trouble, self._warned = "", False
        silent = logging.Logger("librdkafka")  # What matters of its log also comes to `error_cb`.
        silent.addHandler(logging.NullHandler())
        self._reported: list[Any] = []
        try:
            self._admin = self.kafka.admin.AdminClient(settings | {"logger": silent})
            self.consumer = self.kafka.Consumer(
                settings, logger=silent, error_cb=self._reported.append
            )
        except self.kafka.KafkaException as error:
            raise InvalidValueError(f"online.kafka_config: {error.args[0].str()}") from None

    def close(self) -> None:
        self.consumer.close()
        self._admin = None

    def listing(self, seconds: float) -> Listing:
        partitions = []
        for topic in self._topics:
            answer = self.consumer.list_topics(topic, timeout=seconds)
            if error := answer.topics[topic].error:
                raise self.kafka.KafkaException(error)
            partitions += [(topic, number) for number in sorted(answer.topics[topic].partitions)]
        # The client asks only the controller for ids, and a cluster may have none just now.
        has_controller = answer.controller_id in answer.brokers
        return Listing(partitions, self._ids(seconds) if has_controller else {})

    def first_listing(self, seconds: float) -> Listing:
        """As `listing`, but a topic that does not exist is a mistake in the URL."""
        try:
            return self.listing(seconds)
        except self.kafka.KafkaException as error:
            if error.args[0].name() != "UNKNOWN_TOPIC_OR_PART":
                raise
        known = sorted(self.consumer.list_topics(timeout=seconds).topics)
        for topic in self._topics:
            if topic not in known:
                hint = suggest(topic, known) if known else "create it"
                raise InvalidValueError(f"{self.url}: there is no topic {topic!r}; {hint}")
        return self.listing(seconds)

    def bounds(self, partition: Partition, seconds: float) -> range:
        """The offsets that a partition holds."""
        place = self.kafka.TopicPartition(*partition)
        return range(*self.consumer.get_watermark_offsets(place, timeout=seconds))

    def consume(self, most: int, seconds: float) -> list[Any]:
        """Messages, the ends of partitions, and refusals of an offset. Other errors are judged."""
        events = []
        arrived = self.consumer.consume(most, seconds)
        self._classify_reported()
        for message in arrived:
            if (error := message.error()) is None or error.name() in _OF_OFFSETS:
                events.append(message)
            else:
                self._classify(error)
        if events:
            self.trouble, self._warned = "", False
        self._warn_of_trouble()
        return events

    def try_once(self, ask: Callable[[], T]) -> T | None:
        """Calls `ask`, and returns None after an error that may pass."""
        try:
            return ask()
        except self.kafka.KafkaException as error:
            self._classify(error.args[0])
            return None

    def retry(self, ask: Callable[[], T], seconds: float = math.inf) -> T:
        """Calls `ask` until it answers. It drops any message that arrives meanwhile."""
        deadline = time.monotonic() + seconds
        while (answer := self.try_once(ask)) is None:
            self.consumer.poll(_PAUSE_SECONDS)  # Brings the cause, of which `ask` saw a timeout.
            self._classify_reported()
            if time.monotonic() > deadline:
                raise StorageError(
                    f"cannot read {self.url}: {self.trouble}; check the address, and any settings "
                    "that the cluster needs in online.kafka_config"
                )
            if seconds == math.inf:
                self._warn_of_trouble()
        self.trouble = ""
        return answer

    def _ids(self, seconds: float) -> dict[str, str]:
        ids, topics = {}, self.kafka.TopicCollection(self._topics)
        for topic, about in self._admin.describe_topics(topics, request_timeout=seconds).items():
            with contextlib.suppress(self.kafka.KafkaException):  # The next listing asks again.
                ids[topic] = str(about.result().topic_id)
        self._admin.poll(0)  # Empties its log.
        return {topic: found for topic, found in ids.items() if found != _NO_ID}

    def _classify_reported(self) -> None:
        while self._reported:
            self._classify(self._reported.pop(0))

    def _classify(self, error: Any) -> None:
        """Raises for a permanent error, and notes any other that could hold messages up."""
        name = error.name()
        if name in ("_ALL_BROKERS_DOWN", "_MAX_POLL_EXCEEDED"):
            return
        if name == "GROUP_AUTHORIZATION_FAILED" and not self.commits:
            return  # The client needs a group's name, but nothing is asked of that group.
        if name in _PERMANENT or error.fatal() or name == "_FATAL":
            way_out = _PERMANENT.get(name, "the client has given up; run the command again")
            raise StorageError(f"cannot read {self.url}: {error.str()}; {way_out}")
        self.trouble = error.str()

    def _warn_of_trouble(self) -> None:
        if self.trouble and not self._warned:
            self._warned = True
            message = f"{self.url}: {self.trouble}; training waits, and the client tries again"
            warnings.warn(message, LongtailWarning, stacklevel=2)
