"""librdkafka's mock cluster: a real Kafka protocol server, on loopback, inside a producer."""

import json

import confluent_kafka

PARTITIONS = 4  # What the mock gives every topic.


class Broker:
    def __init__(self):
        self._producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        [node] = self._producer.list_topics(timeout=20).brokers.values()
        self.address = f"{node.host}:{node.port}"
        assert node.host == "127.0.0.1"

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def send(self, topic, rows, partition=None):
        """Dicts as JSON, and anything else as it is. They go round the partitions by default."""
        for number, row in enumerate(rows):
            value = json.dumps(row) if isinstance(row, dict) else row
            place = number % PARTITIONS if partition is None else partition
            self._producer.produce(topic, value, partition=place)
        assert self._producer.flush(20) == 0

    def close(self):
        self._producer = None
