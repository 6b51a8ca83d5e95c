"""Kafka as a feed, against librdkafka's mock cluster on loopback."""

import contextlib
import json
import socket
import sys
import threading
import time
import warnings

import confluent_kafka
import pytest
from confluent_kafka import KafkaError
from plain.broker import FETCH, FIND_COORDINATOR, LIST_OFFSETS, Broker

import longtail as lt
from longtail.data.chunk import BadRowError
from longtail.data.features import FeatureSpec, Id, Targets
from longtail.data.streams import kafka, kafka_cluster
from longtail.data.streams.kafka import KafkaFeed
from longtail.data.streams.stream import Stream
from longtail.errors import InvalidValueError, LongtailWarning, StorageError

QUICK = "fetch.wait.max.ms=20\nfetch.error.backoff.ms=20\nreconnect.backoff.max.ms=200"
may_wait = pytest.mark.filterwarnings("ignore:.*training waits")


@pytest.fixture
def broker(request):
    with contextlib.closing(Broker(**getattr(request, "param", {}))) as broker:
        yield broker


@pytest.fixture
def connect(broker, tmp_path):
    def stream_of(topic, state=None, properties="", skip=False, latest=False):
        (file := tmp_path / "client.properties").write_text(f"{QUICK}\n{properties}")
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


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline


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


def test_a_topic_that_ends_before_the_offset_is_refused(broker, connect):
    broker.send("anew", rows([0]), partition=0)
    state = connect("anew").state_dict() | {"position": '[["anew", 0, 500]]'}
    with pytest.raises(InvalidValueError, match=r"has read up to 500.*--warm-start"):
        drain(connect("anew", state, skip=True))


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ("nonsense", "line 4 is not key=value"),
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


def test_a_topic_that_does_not_exist_is_named_beside_a_similar_one(broker, connect):
    broker.send("clicks", rows([1]))
    with pytest.raises(InvalidValueError, match=r"no topic 'clics'.*'clicks'"):
        connect("clicks,clics")


def test_an_outage_is_warned_of_once_and_is_no_idleness(broker, connect):
    broker.send("brief", rows([1]))
    stream = connect("brief")
    assert drain(stream) == [1]
    broker.stop()

    def listen():
        until(lambda: stream.next_batch() or caught)
        assert [stream.next_batch() or stream.idle_for(0) for _ in range(10)] == [False] * 10

    with pytest.warns(LongtailWarning, match="training waits") as caught:
        listen()
    assert len(caught) == 1
    broker.start()
    assert drain(stream) == []
    broker.send("brief", rows([2]))
    assert take(stream, 1) == [2]


@may_wait
def test_an_outage_while_the_features_are_inferred_is_waited_out(broker, monkeypatch):
    broker.send("early", rows(range(8)))
    with contextlib.closing(KafkaFeed(broker.url("early"))) as feed:
        monkeypatch.setattr(kafka, "CONNECT_SECONDS", 0.2)
        broker.stop()
        (back := threading.Timer(1, broker.start)).start()
        assert sum(len(chunk) for chunk, _ in feed.backlog(["id"])) == 8
        back.join()


@may_wait
@pytest.mark.parametrize("request_kind", [FETCH, LIST_OFFSETS])
@pytest.mark.parametrize("error", ["REQUEST_TIMED_OUT", "UNKNOWN", "_TRANSPORT"])
def test_a_request_that_fails_is_tried_again(broker, connect, request_kind, error):
    broker.send("shaky", rows(range(40)))
    broker.fail(request_kind, *[getattr(KafkaError, error)] * 2)
    assert sorted(drain(connect("shaky"))) == list(range(40))


def test_a_topic_that_is_unknown_at_a_refresh_is_waited_for(broker, connect, monkeypatch):
    broker.send("moving", rows(range(4)))
    stream = connect("moving", properties="topic.metadata.propagation.max.ms=0")
    assert len(drain(stream)) == 4
    monkeypatch.setattr(kafka, "REFRESH_SECONDS", 0)
    broker.fail_topic("moving", KafkaError.UNKNOWN_TOPIC_OR_PART)
    with pytest.warns(LongtailWarning, match="Unknown topic.*training waits"):
        assert [stream.next_batch() for _ in range(5)] == [None] * 5
    broker.fail_topic("moving", 0)
    broker.send("moving", rows(range(4, 8)))
    with warnings.catch_warnings(action="ignore"):
        assert sorted(take(stream, 4) + drain(stream)) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("error", "way_out"),
    [
        ("TOPIC_AUTHORIZATION_FAILED", "let this user read the topic"),
        ("INVALID_MSG", "repair the topic"),
        ("UNSUPPORTED_COMPRESSION_TYPE", "upgrade"),
    ],
)
def test_a_permanent_error_ends_the_run(broker, connect, error, way_out):
    broker.send("barred", rows([1]))
    broker.fail(FETCH, *[getattr(KafkaError, error)] * 100)
    with pytest.raises(StorageError, match=f"cannot read kafka://.*{way_out}"):
        drain(connect("barred"))


def test_each_permanent_error_is_one_that_the_client_has():
    names = list(kafka_cluster._PERMANENT)
    assert [KafkaError(getattr(KafkaError, name)).name() for name in names] == names


def test_a_group_that_refuses_matters_only_if_the_user_named_it(broker, connect):
    broker.send("open", rows(range(8)))
    broker.fail(FIND_COORDINATOR, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * 1000)
    unnamed, named = connect("open"), connect("open", properties="group.id=mine")
    with pytest.raises(StorageError, match=r"Group authorization failed.*remove group\.id"):
        until(lambda: named.next_batch() and False)
    assert sorted(drain(unnamed)) == list(range(8))


def test_a_commit_marker_that_has_expired_is_no_lost_message(broker, connect):
    broker.send("exact", rows(range(3)), partition=0, transaction=True)
    stream = connect("exact")
    assert drain(stream) == [0, 1, 2]
    broker.expire("exact", 0, before=4)
    broker.send("exact", rows([3]), partition=0)
    assert drain(connect("exact", stream.state_dict())) == [3]


@may_wait
def test_a_gap_is_counted_once_though_the_broker_fails_to_measure_it(broker, connect):
    broker.send("gap", rows(range(8)), partition=0)
    broker.send("gap", rows([8]), partition=1)
    stream = connect("gap", skip=True)
    broker.expire("gap", 0, before=5)
    broker.fail(LIST_OFFSETS, *[KafkaError.UNKNOWN] * 6)
    with pytest.warns(LongtailWarning, match="offsets 0 to 4: the broker deleted"):
        assert sorted(drain(stream)) == [5, 6, 7, 8]
    assert stream.skipped == 5


@may_wait
def test_a_topic_made_anew_is_refused_though_it_has_grown_past_the_offset(
    broker, connect, monkeypatch
):
    broker.send("again", rows(range(5)), partition=0)
    running = connect("again")
    assert len(drain(running)) == 5
    broker.delete("again")
    broker.send("again", rows(range(8)), partition=0)
    with pytest.raises(InvalidValueError, match=r"'again' was made anew.*--warm-start"):
        drain(connect("again", running.state_dict()))
    monkeypatch.setattr(kafka, "REFRESH_SECONDS", 0)
    with pytest.raises(InvalidValueError, match="'again' was made anew"):
        take(running, 8)


@pytest.mark.parametrize("broker", [{"controller": True}, {"controller": False}], indirect=True)
def test_a_position_without_ids_resumes(broker, connect):
    broker.send("old", rows(range(8)))
    position = json.dumps([["old", number, 1] for number in range(4)])
    stream = connect("old", {"format_version": 1, "position": position, "skipped": 0})
    assert sorted(drain(stream)) == [4, 5, 6, 7]
    broker.send("old", rows([8]))
    assert drain(connect("old", stream.state_dict())) == [8]


def test_json_in_a_schema_registrys_frame_is_read_and_avro_is_named(broker, connect):
    frame = b"\x00\x00\x00\x7b\x0a"  # The schema's number looks like a brace and a line break.
    framed = [frame + json.dumps(row).encode() for row in rows([1, 2])]
    broker.send("framed", [*framed, *rows([3])], partition=0)
    assert drain(connect("framed")) == [1, 2, 3]
    broker.send("framed", [frame + b"\x02\x08"], partition=0)
    with pytest.raises(BadRowError, match="offset 3 has a schema registry's frame around Avro"):
        drain(connect("framed"))


def test_a_missing_client_gives_the_install_hint(broker, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(InvalidValueError, match=r"pip install confluent-kafka$"):
        KafkaFeed(broker.url("any"))
