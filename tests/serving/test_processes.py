"""A server of several processes is one server: one version, one copy of the rows, one count."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from serving.handmade import COMMAND, ROW, Client, Handmade, command, damage, helpers, until
from serving.test_limits import INFER, MIB, padded, post, request, status

from longtail.serving.server import team
from longtail.table.spiller import Limit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def one_for_each(server, count=3):
    """A connection goes to the process that has the fewest."""
    clients = [Client(server.url) for _ in range(count)]
    assert [client.send("/v2/health/ready")[0] for client in clients] == [200] * count
    return clients


def connect(server, data):
    peer = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    peer.sendall(data)
    return peer


def test_each_process_answers_and_any_gives_the_metrics_of_all(bundle):
    with command(bundle.path, "--processes", 3) as server:
        clients = one_for_each(server)
        for client, row in zip(
            clients, [ROW, ROW | {"user": "?"}, ROW | {"tags": []}], strict=True
        ):
            client.score(row)
        assert clients[2].send("/predict/other", {"rows": []})[0] == 404
        for _ in range(12):  # The kernel gives each channel to one of them.
            with grpc.insecure_channel(server.grpc_address) as channel:
                channel.unary_unary(INFER)(request())
        for client in clients:
            assert client.metric("longtail_requests_total", model="model", protocol="http") == 3
            assert client.metric("longtail_errors_total", status="404") == 1
            assert client.metric("longtail_request_seconds_count") == 15
            assert client.metric("longtail_output_sum") == 111.5 + 110.5 + 11.5 + 12 * 21
            assert client.metric("longtail_unknown_ids_total", feature="user") == 1
            assert client.metric("longtail_unknown_id_share") == pytest.approx(13 / 44)
            assert client.metric("longtail_missing_share", feature="tags") == pytest.approx(1 / 15)
            assert client.metric("longtail_model_version") == 1
        for pid in helpers(server):
            os.kill(pid, signal.SIGSTOP)
        assert clients[0].score() == (1, 111.5)
        for client in clients[1:]:
            client.connection.sock.settimeout(0.2)
            with pytest.raises(TimeoutError):
                client.score()


def test_all_move_to_each_version_at_once_and_a_refused_one_moves_none(tmp_path):
    """Each version scores its own number, from its rows and its network together."""
    made, mirror = Handmade(tmp_path / "made"), tmp_path / "mirror"
    made.publish({"ann": 2, "gone": 1000}, bias=-1)
    shutil.copytree(made.path, mirror)
    row, done = {"user": "ann", "item": 7, "tags": [], "price": 0}, threading.Event()

    def ask(clients):
        answers = []
        while not done.wait(0.002):
            answers += [client.score(row) for client in clients]
        return answers

    with (
        command(mirror, f"old={mirror}@1", "--processes", 3) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        clients = one_for_each(server)
        traffic = pool.submit(ask, one_for_each(server))
        try:
            for n in range(2, 14):
                grown = dict.fromkeys(range(100 * n, 100 * n + 2**n), 0)
                made.publish({"ann": 2 * n} | grown, ["gone"], bias=-n, full=n % 5 == 0)
                copy = shutil.copytree(made.folder(n), tmp_path / "copy")
                if n == 9:
                    damage(copy / "changes0.arrow")
                copy.rename(mirror / made.folder(n).name)
                if n == 9:
                    until(lambda: clients[1].metric("longtail_refused_versions_total") == 1)
                elif n != 2:
                    until(lambda n=n: clients[n % 3].score(row)[0] == n)
                    gone = row | {"item": "gone"}
                    assert [client.score(gone) for client in clients] == [(n, n)] * 3
            subprocess.run([*COMMAND, "rollback", mirror, "7"], check=True, capture_output=True)
        finally:
            done.set()
        until(lambda: clients[0].score(row)[0] == 14)
        assert [client.score(row) for client in clients] == [(14, 7)] * 3
        assert [client.score(row, "/predict/old") for client in clients] == [(1, 1)] * 3
        answers = traffic.result()
    assert answers == sorted(answers)
    assert all(version == score != 9 for version, score in answers if version < 14)


def test_the_rows_are_held_once_and_freed_when_they_are_replaced(tmp_path):
    def megabytes(pid, field):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    made = Handmade(tmp_path / "bundle", dim=1024)
    made.publish(dict.fromkeys(range(20_000), 1))  # 78 MiB.
    with command(made.path, "--processes", 3) as server:
        clients = one_for_each(server)
        made.publish(dict.fromkeys(range(0, 20_000, 2), 2))
        until(lambda: clients[0].score()[0] == 2)
        body = {"shared": {"user": 0, "tags": [], "price": 0}, "rows": [{"item": 1}, {"item": 2}]}
        for client in clients:
            assert client.send("/predict", body)[1]["outputs"] == {"score": [3, 4]}
        assert megabytes(server.pid, "RssShmem") > 78
        assert all(megabytes(pid, "RssAnon") < 78 + 40 for pid in helpers(server))
        Handmade(made.path).publish()
        until(lambda: megabytes(server.pid, "RssShmem") < 10)
        assert [client.score() for client in clients] == [(3, 111.5)] * 3


def test_one_budget_holds_for_all_and_stopping_answers_what_each_has_begun(bundle):
    limits = "--max-body-bytes", MIB, "--max-inflight-bytes", 32 * MIB
    with command(bundle.path, "--processes", 3, *limits) as server:
        others, whole = helpers(server), post(padded(MIB))
        peers = [connect(server, whole[:-1]) for _ in range(7)]  # The budget has room for six.
        refused = select.select(peers, [], [], 60)[0][0]
        assert status(refused) == 503
        peers.remove(refused), refused.close()
        for pid in (server.pid, *others):  # As a terminal or a service manager does.
            os.kill(pid, signal.SIGTERM)
        for peer in peers:
            peer.sendall(whole[-1:])
        assert {200} <= set(map(status, peers)) <= {200, 503}
        assert server.wait(60) == 0
        assert all(map(has_ended, others))


@pytest.mark.parametrize("leader", [True, False])
def test_when_any_process_is_killed_none_is_left(bundle, leader):
    with command(bundle.path, "--processes", 3) as server:
        others = helpers(server)
        os.kill(server.pid if leader else others[0], signal.SIGKILL)
        assert server.wait(60) == (-signal.SIGKILL if leader else 1)
        until(lambda: all(map(has_ended, others)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--spill", "spill"], "all in memory; leave out --processes"), ([], "is not a bundle")],
)
def test_a_mistake_is_named_once(tmp_path, flags, message):
    line = [*COMMAND, "serve", "nowhere", "--port", "0", "--processes", "3", *flags]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr.count("\n") == done.stderr.count(message) == 1


def test_where_rows_cannot_be_shared_one_process_serves(bundle):
    with command(bundle.path, before=["prlimit", f"--as={1 << 40}"]) as server:
        assert (helpers(server), Client(server.url).score()) == ([], (1, 111.5))


@pytest.mark.parametrize(("gib", "count"), [(1, 1), (4, 4), (500, 64)])
def test_a_small_container_on_a_large_host_gets_few_processes(monkeypatch, gib, count):
    monkeypatch.setattr(team, "cores", lambda: 64)
    monkeypatch.setattr(team, "limits", lambda: [Limit("the container", gib << 30, 0)])
    monkeypatch.setattr(team._core.serving, "share_layers", lambda: True)
    assert team.default_processes(None) == count
