"""Clients that send too much, too slowly or nothing are refused, and the others are answered."""

import gzip
import http.client
import json
import re
import resource
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from serving.handmade import ROW, Client, command, helpers, serving, until

from longtail.serving.server import limits
from longtail.serving.server.rpc import SERVICE, message

INFER = f"/{SERVICE}/ModelInfer"
LIVE = b"GET /v2/health/live HTTP/1.1\r\n"
MIB = 1 << 20


def post(body, headers=b""):
    return b"POST /predict HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (headers, len(body), body)


def padded(size):
    """A good body of that many bytes."""
    return json.dumps({"rows": [ROW]}).encode().ljust(size)


def request(tags=None):
    """A gRPC message whose score is 21, and 10 more for each tag that is 7."""
    made = message("ModelInferRequest")(model_name="model")
    for name, value in [("user", 7), ("item", 7), ("price", 1), ("tags", 0)]:
        array = np.array([value]) if tags is None or name != "tags" else tags
        made.inputs.add(name=name, datatype=f"INT{8 * array.itemsize}", shape=array.shape)
        made.raw_input_contents.append(array.tobytes())
    return made.SerializeToString()


def code(call):
    """How a gRPC call ended."""
    return call.exception().code().name if call.exception() else "OK"


def status(peer):
    """That of the next answer, or None if the connection ends with none."""
    with suppress(ConnectionError), http.client.HTTPResponse(peer) as response:
        response.begin()
        response.read()
        return response.status


@pytest.fixture(autouse=True)
def _no_traceback(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def connect():
    """Opens a socket to a URL or an address, and sends as much of `data` as is taken."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits.ask_for_descriptors()

    def connect(address, data=b""):
        peer = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 60)
        with suppress(ConnectionError):
            stack.enter_context(peer).sendall(data)
        return peer

    with ExitStack() as stack:
        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def stalled(channel, count, method=INFER):
    """Calls that never send their message."""
    over = threading.Event()
    calls = [channel.stream_unary(method).future(iter(over.wait, True)) for _ in range(count)]
    try:
        yield calls
    finally:
        over.set()


CHUNKED = b"POST /predict HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n \r\n0\r\n"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(LIVE + b"a: " + b"x" * 32_000 + b"\r\n\r\n", 200, id="just short enough"),
        pytest.param(LIVE + b"a: " + b"x" * 33_000 + b"\r\n\r\n", 431, id="a long header"),
        pytest.param(LIVE + b"a: " + b"x" * 4 * MIB, 431, id="an endless header"),
        pytest.param(b"GET /" + b"x" * 33_000, 431, id="an endless path"),
        pytest.param(LIVE + b"a: b\r\n" * 101 + b"\r\n", 431, id="many headers"),
        pytest.param(LIVE + b"a: b\r\n" * 102, 431, id="endless headers"),
        pytest.param(CHUNKED + b"a: " + b"x" * 70_000, 431, id="an endless trailer"),
        pytest.param((LIVE + b"\r\n") * 1000, 429, id="many requests at once"),
        pytest.param(b"\x16\x03\x01", 400, id="not HTTP"),
    ],
)
def test_long_headers_are_refused_before_their_end(server, connect, data, expected):
    assert status(connect(server.url, data)) == expected


def test_requests_may_be_sent_ahead_of_their_answers(server, connect):
    peer = connect(server.url, post(padded(20_000)) * 50 + LIVE + b"connection: close\r\n\r\n")
    with peer.makefile("rb") as answers:
        assert answers.read().count(b"111.5") == 50


def test_grpc_refuses_long_headers_and_a_message_that_inflates_too_far(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = channel.unary_unary(INFER).future
        assert code(infer(request(), metadata=[("a", "x" * 33_000)])) == "RESOURCE_EXHAUSTED"
        assert code(infer(bytes(MIB), compression=grpc.Compression.Gzip)) == "RESOURCE_EXHAUSTED"
        assert code(infer(request(), compression=grpc.Compression.Gzip)) == "OK"


def test_a_slow_client_is_closed_but_one_that_waits_for_the_server_is_not(
    bundle, connect, gate, monkeypatch
):
    for name in ("HEAD_SECONDS", "BODY_SECONDS", "IDLE_SECONDS"):
        monkeypatch.setattr(limits, name, 1)
    with serving(bundle.path) as server, grpc.insecure_channel(server.grpc_address) as channel:
        gate.open.clear()
        waiting = connect(server.url, post(padded(100)))
        assert gate.reached.wait(60)
        refused = connect(server.url, post(padded(100), b"content-encoding: br\r\n")[:-50])
        assert status(refused) == 415
        refused.sendall(b" ")
        halves = (b"", b"\r\n", LIVE, post(padded(100))[:-1], LIVE + b"\r\n" + LIVE)
        slow = [connect(server.url, data) for data in halves]
        with stalled(channel, 1) as calls:
            assert [status(peer) for peer in slow] == [408, 408, 408, 408, 200]
            assert code(calls[0]) == "UNAVAILABLE"
        assert [status(peer) for peer in (*slow, refused)] == [None] * 6
        gate.open.set()
        assert status(waiting) == 200


def test_a_crowd_pushes_out_the_silent_before_the_idle_even_in_tls_handshakes(
    bundle, connect, certificate, monkeypatch
):
    monkeypatch.setattr(limits, "connections", lambda: (16, 8))
    monkeypatch.setattr(limits, "HEAD_SECONDS", 70)
    cert, key = certificate
    with serving(bundle.path, tls_cert=cert, tls_key=key) as server:
        old, new = (Client(server.url, ssl.create_default_context(cafile=cert)) for _ in range(2))
        assert old.score() == (1, 111.5)
        silent = [connect(server.url) for _ in range(50)]
        assert [peer.recv(1) for peer in silent[:35]] == [b""] * 35
        assert old.score() == new.score() == (1, 111.5)
        old.connection.close(), new.connection.close()


def test_both_protocols_share_one_budget_that_keeps_room_for_small_requests(bundle, connect, gate):
    options = {"max_body_bytes": MIB, "max_inflight_bytes": 32 * MIB, "workers": 1}
    large = request(np.zeros((100, 1200), np.int64))
    with (
        serving(bundle.path, **options) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        infer, budget = channel.unary_unary(INFER).future, server._service.budget
        gate.open.clear()
        peers = [connect(server.url, post(padded(MIB))) for _ in range(3)]
        calls = [infer(large) for _ in range(3)]
        until(lambda: budget.held == 3 * (MIB + len(large)))
        client = Client(server.url)
        assert client.send("/predict", padded(MIB))[0] == 503
        assert client.response.getheader("retry-after") == "1"
        zipped = gzip.compress(padded(MIB))
        assert client.send("/predict", zipped, {"content-encoding": "gzip"})[0] == 503
        assert code(infer(large)) == "UNAVAILABLE"
        assert client.metric("longtail_queue_depth") == 0  # Only one is parsed at a time.
        peers.append(connect(server.url, post(padded(1000))))
        calls.append(infer(request()))
        until(lambda: client.metric("longtail_queue_depth") == 2)
        calls.pop(0).cancel()
        gate.open.set()
        assert [*map(status, peers), *map(code, calls)] == [200] * 4 + ["OK"] * 3
        until(lambda: budget.held == 0)
        assert client.send("/predict", zipped, {"content-encoding": "gzip"})[0] == 200


def test_an_answer_counts_until_it_is_read(bundle, connect):
    body = json.dumps({"id": "x" * 15 * MIB, "inputs": []}).encode()
    inputs = [{"name": n, "datatype": "INT8", "shape": [1], "data": [7]} for n in ROW]
    body = body.replace(b"[]", json.dumps(inputs).encode())
    with serving(bundle.path) as server:
        peer = connect(server.url, post(body).replace(b"/predict", b"/v2/models/model/infer"))
        assert peer.recv(12) == b"HTTP/1.1 200"
        assert server._service.budget.held > 15 * MIB
        peer.close()
        until(lambda: server._service.budget.held == 0)


def test_stalled_grpc_calls_give_way_and_need_the_token_first(bundle):
    with serving(bundle.path) as server, grpc.insecure_channel(server.grpc_address) as channel:
        with stalled(channel, 150) as calls:
            until(lambda: any(call.done() for call in calls))
            assert code(channel.unary_unary(INFER).future(request())) == "OK"
            until(lambda: sum(not call.done() for call in calls) <= 6)
        assert {code(call) for call in calls} <= {"UNAVAILABLE", "INVALID_ARGUMENT"}
        assert code(channel.unary_unary(INFER).future(request())) == "OK"
    with (
        serving(bundle.path, token="s3cret") as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        stalled(channel, 1) as calls,
    ):
        assert code(calls[0]) == "UNAUTHENTICATED"


@contextmanager
def capped(bundle):
    """A server with 1,024 descriptors, that must stay under 1 GiB and answer all good requests."""
    done = threading.Event()

    def ask(once):
        once()
        asking.wait()
        while not done.wait(0.01):
            once()

    with (
        command(
            bundle.path, "--processes=2", "--workers=8", before=["prlimit", "--nofile=1024"]
        ) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        ThreadPoolExecutor(2) as pool,
    ):
        asking = threading.Barrier(3, timeout=60)
        asks = Client(server.url).score, lambda: channel.unary_unary(INFER)(request(), timeout=60)
        good = [pool.submit(ask, once) for once in asks]
        try:
            asking.wait()
            yield server
        finally:
            done.set()
        for one in good:
            one.result()
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in (server.pid, *helpers(server)))
        assert sum(int(re.search(r"VmHWM:\s+(\d+)", text)[1]) for text in texts) < MIB  # In kB.


def test_under_1024_descriptors_thousands_of_silent_connections_stop_nothing(bundle, connect):
    with capped(bundle) as server:
        halves = (b"", LIVE + b"a: b", LIVE + b"a: " + b"x" * 100_000)
        peers = [connect(server.url, halves[n % 3]) for n in range(2000)]
        mute = [connect(server.grpc_address) for _ in range(2000)]
        bundle.publish({"ann": 2})
        until(lambda: Client(server.url).score() == (2, 112.5))
        assert {status(peer) for peer in peers} == {408, 431, 503}
        for peer in mute:
            while peer.recv(1000):
                pass
        with grpc.insecure_channel(server.grpc_address) as channel:
            assert code(channel.unary_unary(INFER).future(request())) == "OK"


def test_under_1_gib_bodies_that_grow_when_inflated_or_parsed_are_refused(bundle, connect):
    empty_rows = b'{"rows": [' + b"{}," * 5_000_000 + b"{}]}"
    one_list = json.dumps({"rows": [ROW | {"tags": "|" * 16_000_000}]}).encode()
    empty_inputs = request() + b"\x2a\0" * 8_000_000
    with capped(bundle) as server, grpc.insecure_channel(server.grpc_address) as channel:
        zipped = post(gzip.compress(empty_rows), b"content-encoding: gzip\r\n")
        peers = [connect(server.url, zipped) for _ in range(150)]
        assert {status(peer) for peer in peers} == {413, 503}
        assert status(connect(server.url, post(empty_rows))) == 413
        assert "shorter list" in Client(server.url).send("/predict", one_list)[1]["error"]
        infer = channel.unary_unary(INFER).future
        calls = [infer(empty_inputs, compression=grpc.Compression.Gzip) for _ in range(8)]
        assert "RESOURCE_EXHAUSTED" in {code(call) for call in calls}
        answer = message("ModelInferResponse").FromString(
            infer(request(np.full((1000, 2000), 7))).result()
        )
        assert set(np.frombuffer(answer.raw_output_contents[0], np.float32)) == {20_021}
        assert Client(server.url).send("/predict", padded(16 * MIB))[0] == 200
