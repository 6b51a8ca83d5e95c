"""What a Kafka consumer is made from: a URL, a file of properties, and the optional client."""

import re
from typing import Any, NamedTuple

from longtail import files
from longtail.errors import InvalidValueError

_URL = re.compile(r"kafka://([^/@?\s]+)/([\w.-]+(?:,[\w.-]+)*)/?", re.ASCII)
_USUAL = {"group.id": "longtail", "fetch.wait.max.ms": "100", "fetch.queue.backoff.ms": "100"}
_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
    "auto.offset.reset": "error",
    "allow.auto.create.topics": "false",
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
    """The module `confluent_kafka`."""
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
