"""Kafka as a feed, against librdkafka's mock cluster on loopback."""

import contextlib
import json
import socket
import sys
import time

import confluent_kafka
import pytest
from plain.broker import Broker

import longtail as lt
from longtail.data import kafka
from longtail.data.chunk import BadRowError
from longtail.data.endless import Stream
from longtail.data.features import FeatureSpec, Id, Targets
from longtail.data.kafka import KafkaFeed
from longtail.errors import InvalidValueError, LongtailWarning, StorageError


@pytest.fixture(scope="module")
def broker():
    with contextlib.closing(Broker()) as broker:
        yield broker


@pytest.fixture
def connect(broker, tmp_path):
    def stream_of(topic, state=None, properties="", skip=False, latest=False):
        (file := tmp_path / "client.properties").write_text(f"fetch.wait.max.ms=20\n{properties}")
        feed = feeds.enter_context(contextlib.closing(KafkaFeed(broker.url(topic), str(file))))
        if latest:
            feed.skip_to_the_end()
        spec, targets = FeatureSpec(features={"id": Id()}), Targets(labels=["click"])
        stream = Stream(feed, spec, targets, batch_size=16, wait=0.05, skip_bad_rows=skip)
        if state:
            stream.load_state_dict(state)
        return stream

    with contextlib.ExitStack() as feeds:
        yield stream_of


def rows(ids):
    return [{"click": 1, "id": each} for each in ids]


def take(stream, count):
    seen, deadline = [], time.monotonic() + 30
    while len(seen) < count:
        assert time.monotonic() < deadline, seen
        seen += batch.keys.tolist() if (batch := stream.next_batch()) else []
    return seen


def drain(stream):
    seen, deadline = [], time.monotonic() + 30
    while (batch := stream.next_batch()) or not stream.idle_for(0):
        assert time.monotonic() < deadline, seen
        seen += batch.keys.tolist() if batch else []
    return seen


def test_saved_offsets_give_each_message_of_several_topics_once(broker, connect):
    broker.send("left", rows(range(60)))
    broker.send("right", rows(range(60, 100)))
    stream = connect("left,right")
    first, state = take(stream, 40), stream.state_dict()
    take(stream, 20)  # As a trainer that is killed would, after its last checkpoint.
    assert sum(offset for *_, offset in json.loads(state["position"])) == len(first)
    assert sorted(first + drain(connect("left,right", state))) == list(range(100))


def test_a_pause_of_twice_the_poll_limit_leaves_no_gap_or_repeat(broker, connect):
    broker.send("paused", rows(range(50)))
    limits = "max.poll.interval.ms=1000\nsession.timeout.ms=1000\nheartbeat.interval.ms=100"
    stream = connect("paused", properties=f"{limits}\ngroup.id=pausing")
    before = take(stream, 16)
    broker.send("paused", rows(range(50, 80)))
    time.sleep(2.2)
    broker.send("paused", rows(range(80, 100)))
    assert sorted(before + take(stream, 100 - len(before)) + drain(stream)) == list(range(100))


def test_saved_offsets_are_committed_to_a_named_group(broker, connect):
    broker.send("watched", rows(range(20)), partition=0)
    stream = connect("watched", properties="group.id=watchers")
    drain(stream)
    watcher = confluent_kafka.Consumer(
        {"bootstrap.servers": broker.address, "group.id": "watchers"}
    )
    place, deadline = [confluent_kafka.TopicPartition("watched", 0)], time.monotonic() + 30
    with contextlib.closing(watcher):
        assert watcher.committed(place, 20)[0].offset < 0
        stream.saved()
        while watcher.committed(place, 20)[0].offset != 20:
            assert time.monotonic() < deadline


def test_ids_keep_their_keys_and_a_tombstone_is_no_row(broker, connect):
    ids = [2**63 + 5, 2**53 + 1, "007", "猫", 12.0, True]
    pretty = json.dumps({"id": 9, "click": True}, indent=2)
    broker.send("odd", [*rows(ids), None, {"click": 0}, pretty], partition=1)
    texts = [str(2**63 + 5), str(2**53 + 1), "007", "猫", "12", "true", "9"]
    assert drain(connect("odd")) == lt.keys(texts).tolist()


def test_latest_passes_over_old_messages_and_a_partition_without_an_offset_starts_at_0(
    broker, connect
):
    broker.send("late", rows(range(8)))
    state = connect("late", latest=True).state_dict()
    broker.send("late", rows([8]))
    assert drain(connect("late", state)) == [8]
    fewer = json.dumps(json.loads(state["position"])[:3])  # As before the last partition was added.
    assert sorted(drain(connect("late", state | {"position": fewer}))) == [3, 7, 8]


@pytest.mark.parametrize(
    "bad", [b"\x00\xffavro", b"[1]", b" ", b'{"click": 2, "id": 1}', b'{"id": 1']
)
def test_a_bad_message_is_named_or_skipped(broker, connect, bad):
    broker.send(topic := f"bad{bad.hex()}", [*rows([1]), bad, *rows([2])], partition=2)
    if bad.strip():
        with pytest.raises(BadRowError, match=f"{topic}, partition 2, offset 1.*--skip-bad-rows"):
            drain(connect(topic))
    with (
        pytest.warns(LongtailWarning, match="skipping") if bad.strip() else contextlib.nullcontext()
    ):
        assert drain(connect(topic, skip=True)) == [1, 2]


def test_messages_that_the_broker_dropped_are_an_error_or_are_counted(broker, connect):
    broker.send("short", rows([0]), partition=0)
    state = connect("short").state_dict()
    for number in range(1, 9):  # The mock keeps 5 MB of a partition.
        broker.send("short", [{"click": 1, "id": number, "pad": "x" * 900_000}], partition=0)
    with pytest.raises(BadRowError, match=r"partition 0, offsets 0 to \d: the broker deleted"):
        drain(connect("short", state))
    stream = connect("short", state, skip=True)
    with pytest.warns(LongtailWarning, match="deleted"):
        assert drain(stream) == list(range(stream.skipped, 9))


def test_a_topic_that_was_made_anew_is_refused(broker, connect):
    broker.send("anew", rows([0]), partition=0)
    state = connect("anew").state_dict() | {"position": '[["anew", 0, 500]]'}
    with pytest.raises(InvalidValueError, match=r"has read up to 500.*--warm-start"):
        drain(connect("anew", state, skip=True))


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ("nonsense", "line 2 is not key=value"),
        ("no.such=1", "no.such"),
        ("enable.auto.commit=true", "remove the line"),
    ],
)
def test_a_bad_property_is_named(connect, properties, message):
    with pytest.raises(InvalidValueError, match=message):
        connect("any", properties=properties)


@pytest.mark.parametrize(
    "url", ["kafka://127.0.0.1:1", "kafka:///topic", "kafka://me:secret@127.0.0.1:1/topic"]
)
def test_a_bad_url_is_refused_before_any_connection(url):
    with pytest.raises(InvalidValueError, match="is written kafka://HOST:PORT/TOPIC") as caught:
        KafkaFeed(url)
    assert "secret" not in str(caught.value)


def test_a_broker_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(kafka, "CONNECT_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Held, but not listening.
        with pytest.raises(StorageError, match=r"cannot read kafka://127.0.0.1.*check the address"):
            KafkaFeed(f"kafka://127.0.0.1:{ours.getsockname()[1]}/topic")


def test_a_broker_that_goes_away_is_warned_of_once_and_waited_for():
    (gone := Broker()).send("brief", rows([1]))
    with contextlib.closing(KafkaFeed(gone.url("brief"))) as feed:
        while feed.take(1, ["id"]) is None:
            pass
        gone.close()

        def listen():
            deadline = time.monotonic() + 30
            while not caught:
                assert feed.take(1, ["id"]) is None
                assert time.monotonic() < deadline
            assert [feed.take(1, ["id"]) for _ in range(10)] == [None] * 10

        with pytest.warns(LongtailWarning, match="training waits") as caught:
            listen()
        assert len(caught) == 1


def test_a_missing_client_gives_the_install_hint(broker, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(InvalidValueError, match=r"pip install confluent-kafka$"):
        KafkaFeed(broker.url("any"))
