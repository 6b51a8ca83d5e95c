"""Running a server: following bundles, limits, metrics, access, starting and stopping."""

import json
import shutil
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tritonclient.grpc
from serving.handmade import ROW, Client, Handmade, command, damage, serving, until
from tritonclient.utils import InferenceServerException

import longtail as lt
from longtail.serving.server import workers
from longtail.serving.server.options import NamedBundle
from longtail.serving.version import Version


def test_it_follows_deltas_and_counts_a_refused_one(bundle, caplog, tmp_path):
    mirror = shutil.copytree(bundle.path, tmp_path / "mirror")

    def ship(version):
        bundle.folder(version).rename(mirror / bundle.folder(version).name)

    bundle.publish({"ann": 2})
    bundle.publish({"ann": 3})
    bundle.publish({"ann": 4}, full=True)
    damage(bundle.folder(3) / "changes0.arrow")
    with serving(mirror) as server:
        client = Client(server.url)
        ship(2)
        until(lambda: client.score() == (2, 112.5))
        ship(3)
        until(lambda: client.metric("longtail_refused_versions_total", model="model") == 1)
        assert "version 3 is refused" in caplog.text
        assert client.score() == (2, 112.5)
        ship(4)
        until(lambda: client.score() == (4, 114.5))
        assert client.metric("longtail_refused_versions_total") == 1


def test_named_bundles_take_the_same_request_and_a_pinned_one_stays(bundle, tmp_path):
    other = Handmade(tmp_path / "other", ids=("user", "shop"))
    other.publish(bias=1000)
    row = ROW | {"shop": "bob", "soon": 1}
    bundles = f"a={bundle.path}", f"old={bundle.path}@1", f"b={other.path}"
    with serving(*bundles, ignore=frozenset(["soon"])) as server:
        client = Client(server.url)
        bundle.publish({"ann": 2})
        until(lambda: client.score(row) == (2, 112.5))
        scores = [client.score(row, f"/predict/{name}") for name in ("a", "old", "b")]
        assert scores == [(2, 112.5), (1, 111.5), (1, 1103.5)]


def test_clients_may_go_on_sending_a_column_that_a_new_model_has_dropped(bundle):
    with serving(bundle.path) as server:
        client = Client(server.url)
        Handmade(bundle.path, ids=("user",), dim=3).publish()
        until(lambda: client.score() == (2, 101.5))


@pytest.mark.parametrize(
    ("argument", "parsed"),
    [
        ("b", ("b", "model", None)),
        ("new=b@12", ("b", "new", 12)),
        ("s3://x/day=3/b", ("s3://x/day=3/b", "model", None)),
        ("a=me@host/b", ("me@host/b", "a", None)),
        ("day=3@2", ("day=3@2", "model", None)),
    ],
)
def test_a_bundle_argument_is_parsed(argument, parsed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("day=3@2").mkdir()
    assert NamedBundle.parse(argument) == parsed


def test_metrics(bundle):
    with serving(bundle.path) as server:
        client = Client(server.url)
        client.send("/predict", {"rows": [ROW, ROW | {"user": "stranger"}]})
        client.send("/predict", {"rows": [{}]})
        client.send("/predict/a%22b", {"rows": []})
        assert client.metric("longtail_requests_total", model="model", protocol="http") == 2
        assert client.metric("longtail_errors_total", model="model", status="400") == 1
        assert client.metric("longtail_errors_total", model="", status="404") == 1
        assert client.metric("longtail_rows_total") == 2
        assert client.metric("longtail_request_seconds_count") == 1
        assert client.metric("longtail_unknown_ids_total", feature="user") == 1
        assert client.metric("longtail_unknown_id_share") == pytest.approx(1 / 6)
        assert client.metric("longtail_model_version") == 1
        assert 0 < client.metric("longtail_model_age_seconds") < 600


def test_waiting_requests_run_together_and_a_full_queue_is_told_at_once(bundle, gate):
    rows = [ROW | {"price": price} for price in (1, 2, "dear", 4, 5)]
    rows[3] |= {"price": 3e38, "user": "huge"}
    bundle.publish({"huge": 3e38})
    with serving(bundle.path, workers=1, max_queue=5) as server, ThreadPoolExecutor(6) as pool:
        client = Client(server.url)
        gate.open.clear()
        first = pool.submit(Client(server.url).score)
        assert gate.reached.wait(60)
        sent = [pool.submit(Client(server.url).send, "/predict", {"rows": [row]}) for row in rows]
        until(lambda: client.metric("longtail_queue_depth") == 5)
        status, answer = client.send("/predict", {"rows": [ROW]})
        assert (status, client.response.getheader("retry-after")) == (503, "1")
        assert "queue is full" in answer["error"]
        gate.open.set()
        assert first.result() == (2, 111.5)
        answers = [future.result()[1] for future in sent]
        assert [answers[i]["outputs"]["score"] for i in (0, 1, 4)] == [[112], [113], [116]]
        assert "'dear'" in answers[2]["error"]
        assert "not finite" in answers[3]["error"]
        gate.open.clear(), gate.reached.clear()
        before = client.metric("longtail_batch_requests_count")
        first = pool.submit(Client(server.url).score)
        assert gate.reached.wait(60)
        sent = [pool.submit(Client(server.url).score, ROW | {"price": p}) for p in range(5)]
        until(lambda: client.metric("longtail_queue_depth") == 5)
        gate.open.set()
        assert [future.result()[1] for future in sent] == [111, 112, 113, 114, 115]
        assert client.metric("longtail_batch_requests_count") == before + 2


def test_quick_requests_are_scored_by_the_loop_and_slow_ones_by_workers(bundle, monkeypatch):
    on_worker, clock, run = [], [0.0], Version.run

    def timed(version, jobs):
        on_worker.append(threading.current_thread().name == "longtail-worker")
        clock[0] += seconds
        run(version, jobs)

    with serving(bundle.path, workers=None) as server:
        monkeypatch.setattr(Version, "run", timed)
        clocks = dict.fromkeys(["thread_time", "perf_counter"], lambda: clock[0])
        monkeypatch.setattr(workers, "time", SimpleNamespace(**clocks))
        client = Client(server.url)
        for seconds in [1e-4, 1e-4, 1e-4, 0.003, 0.003] + [1e-4] * 5:  # noqa: B007
            assert client.score() == (1, 111.5)
        assert on_worker == [True, False, False, False] + [True] * 5 + [False]
        assert "'dear'" in client.send("/predict", {"rows": [ROW | {"price": "dear"}]})[1]["error"]
        assert client.send("/predict", json.dumps({"rows": [ROW]}).ljust(300_000))[0] == 200
        assert on_worker[-1]


def test_it_is_live_but_not_ready_until_it_has_warmed_up(bundle, gate):
    server = serving(bundle.path)
    gate.open.clear()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(server.__enter__)
        assert gate.reached.wait(60)
        client = Client(server.url)
        paths = ["/v2/health/live", "/v2/health/ready", "/v2/models/model/ready"]
        assert [client.send(path)[0] for path in paths] == [200, 503, 503]
        assert client.send("/predict", {"rows": [ROW]})[0] == 503
        gate.open.set()
        starting.result()
    assert [client.send(path)[0] for path in paths] == [200, 200, 200]
    server.__exit__()


def test_stopping_answers_the_requests_that_are_under_way(bundle, gate):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) != 0

    with ThreadPoolExecutor(2) as pool:
        server = serving(bundle.path).__enter__()
        gate.open.clear()
        asked = pool.submit(Client(server.url).score)
        assert gate.reached.wait(60)
        stopping = pool.submit(server.__exit__)
        until(refuses)
        gate.open.set()
        assert asked.result() == (1, 111.5)
        stopping.result()


def test_the_command_wants_its_token_listens_on_loopback_and_ends_on_sigterm(bundle):
    with command(bundle.path, LONGTAIL_TOKEN="s3cret") as process:
        client, body = Client(process.url), {"rows": [ROW]}
        assert process.url.startswith("http://127.0.0.1:")
        assert client.send("/v2/health/ready")[0] == 200
        for path in ("/v2", "/metrics", "/v2/models/model", "/v2/models/other/ready"):
            assert client.send(path)[0] == 401
        for header, status in [
            ("", 401),
            ("Bearer s3cre", 401),
            ("s3cret", 401),
            ("Bearer s3cret", 200),
        ]:
            assert client.send("/predict", body, {"authorization": header})[0] == status
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


def test_tls_and_a_token_guard_both_protocols(bundle, certificate):
    cert, key = certificate
    token = {"authorization": "Bearer s3cret"}
    with serving(bundle.path, token="s3cret", tls_cert=cert, tls_key=key) as server:
        client = Client(server.url, ssl.create_default_context(cafile=cert))
        assert client.send("/predict", {"rows": [ROW]}, token)[0] == 200
        client.connection.close()
        with pytest.raises(OSError, match=r"closed|reset"):
            Client(server.url).score()
        with tritonclient.grpc.InferenceServerClient(
            server.grpc_address, ssl=True, root_certificates=cert
        ) as secure:
            assert secure.is_server_ready()
            assert secure.is_model_ready("model", headers=token)
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                secure.infer("model", [])
    with pytest.raises(lt.LongtailError, match="cannot use the PEM certificate and key"):
        serving(bundle.path, tls_cert=key, tls_key=cert).__enter__()


def test_what_keeps_it_from_starting_is_named(bundle, tmp_path):
    from longtail.serving.server.listeners import Server
    from longtail.serving.server.options import ServerOptions

    threads = threading.active_count()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, ports in [("--port", (port, 0)), ("--grpc-port", (0, port))]:
            options = ServerOptions(port=ports[0], grpc_port=ports[1])
            with pytest.raises(lt.LongtailError, match=f"in use; choose another {flag}"):
                Server([NamedBundle(str(bundle.path))], options).__enter__()
    for bundles, options, message in [
        ([bundle.path, bundle.path], {}, "2 bundles are named 'model'"),
        ([tmp_path / "nowhere"], {}, "is not a bundle"),
        ([f"{bundle.path}@5"], {}, "has no version 5"),
        ([bundle.path], {"token": ""}, "not empty"),
        ([bundle.path], {"max_rows": 0}, "--max-rows must be at least 1"),
        ([bundle.path], {"max_inflight_bytes": 10**8}, "at least 16 times --max-body-bytes"),
        ([bundle.path], {"tls_key": tmp_path}, "both --tls-cert and --tls-key"),
    ]:
        with pytest.raises(lt.LongtailError, match=message):
            serving(*bundles, **options).__enter__()
    until(lambda: threading.active_count() <= threads)


def test_fifty_reloads_under_traffic_fail_no_request_and_memory_levels_off(tmp_path):
    """Each version is full, takes over 7 MB in memory, and scores its own number."""
    made, mirror = Handmade(tmp_path / "made", dim=64), tmp_path / "mirror"
    made.publish(dict.fromkeys(range(25_000), 0) | {"ann": 2}, bias=-1)
    shutil.copytree(made.path, mirror)
    row, done, resident = {"user": "ann", "item": 7, "tags": [], "price": 0}, threading.Event(), []

    def ask(url):
        client, answers = Client(url), set()
        while not done.wait(0.002):
            answers.add(client.score(row))
        return answers

    with command(mirror) as server, ThreadPoolExecutor(2) as pool:
        client, traffic = Client(server.url), [pool.submit(ask, server.url) for _ in range(2)]
        try:
            for n in range(2, 52):
                assert made.publish({"ann": 2 * n}, bias=-n, full=True) == n
                copy = shutil.copytree(made.folder(n), tmp_path / "copy")
                if n == 30:
                    damage(copy / "rows0.arrow")
                copy.rename(mirror / made.folder(n).name)
                if n == 30:
                    until(lambda: client.metric("longtail_refused_versions_total") == 1)
                else:
                    until(lambda n=n: client.score(row)[0] == n)
                    shutil.rmtree(mirror / made.folder(n - 1).name)
                resident.append(client.metric("process_resident_memory_bytes"))
        finally:
            done.set()
        answers = set().union(*(future.result() for future in traffic))
        assert client.metric("longtail_errors_total") == 0
    assert all(version == score != 30 for version, score in answers)
    assert len(answers) > 10
    assert min(resident[-10:]) - max(resident[10:20]) < 20 << 20
