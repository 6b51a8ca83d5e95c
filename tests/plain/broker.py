"""librdkafka's mock cluster: a real Kafka protocol server, on loopback, called through ctypes."""

import ctypes
import functools
import json
from pathlib import Path

import confluent_kafka

PARTITIONS = 4  # What the mock gives every topic.
FETCH, LIST_OFFSETS, FIND_COORDINATOR = 1, 2, 10  # The protocol's kinds of request.


@functools.cache
def _library():
    """The very copy that `confluent_kafka` has loaded."""
    maps = Path("/proc/self/maps").read_text().split()
    library = ctypes.CDLL(next(word for word in maps if "/librdkafka" in word))
    for name in "conf_new", "new", "mock_cluster_new":
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class Broker:
    def __init__(self, controller=True):
        library, size = _library(), ctypes.c_size_t(0)
        settings = ctypes.c_void_p(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(settings, b"log_level", b"0", None, size)
        self._owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, None, size))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, 1))
        self.address = self._call("cluster_bootstraps").decode()
        assert self.address.startswith("127.0.0.1:")
        self._call("set_controller_id", 1 if controller else -1)

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def send(self, topic, rows, partition=None, transaction=False):
        """Dicts as JSON, and anything else as it is. They go round the partitions by default."""
        settings = {"bootstrap.servers": self.address, "log_level": 0}
        settings |= {"transactional.id": topic} if transaction else {}
        producer = confluent_kafka.Producer(settings)
        producer.list_topics(topic, timeout=20)  # Makes the topic.
        if transaction:
            producer.init_transactions(20)
            producer.begin_transaction()
        for number, row in enumerate(rows):
            value = json.dumps(row) if isinstance(row, dict) else row
            place = number % PARTITIONS if partition is None else partition
            producer.produce(topic, value, partition=place)
        assert producer.flush(20) == 0
        if transaction:
            producer.commit_transaction(20)

    def fail(self, request, *codes):
        """Answers the next requests of a kind with these errors."""
        errors = (ctypes.c_int * len(codes))(*codes)
        self._call("push_request_errors_array", request, ctypes.c_size_t(len(codes)), errors)

    def fail_topic(self, topic, code):
        """Describes the topic with this error, until it is 0."""
        self._call("topic_set_error", topic.encode(), code)

    def expire(self, topic, partition, before):
        """Deletes old messages, as retention does."""
        place = topic.encode(), partition, ctypes.c_int64(before)
        assert self._call("partition_delete_records", *place) == 0

    def delete(self, topic):
        assert self._call("topic_delete", topic.encode()) == 0

    def stop(self):
        assert self._call("broker_set_down", 1) == 0

    def start(self):
        assert self._call("broker_set_up", 1) == 0

    def close(self):
        self._call("cluster_destroy")
        _library().rd_kafka_destroy(self._owner)

    def _call(self, name, *arguments):
        return getattr(_library(), f"rd_kafka_mock_{name}")(self._cluster, *arguments)
