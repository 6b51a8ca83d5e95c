"""What Kubernetes expects: probes, a wait for the bundle, and an end on SIGTERM as process 1."""

import os
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import tritonclient.grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from serving.handmade import COMMAND, Client, Handmade, serving, until

import longtail as lt

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def probes(server):
    """Whether it is live, and whether it is ready. Every way to ask must agree."""
    client = Client(server.url)
    with (
        grpc.insecure_channel(server.grpc_address) as channel,
        tritonclient.grpc.InferenceServerClient(server.grpc_address) as triton,
    ):

        def check(name):
            return HealthStub(channel).Check(HealthCheckRequest(service=name)).status == SERVING

        (live,) = {
            client.send("/v2/health/live")[0] == 200,
            triton.is_server_live(),
            check("liveness"),
        }
        (ready,) = {
            *(client.send(path)[0] == 200 for path in ("/v2/health/ready", "/v2/models/b/ready")),
            triton.is_server_ready(),
            triton.is_model_ready("b"),
            *map(check, ["", "readiness", "inference.GRPCInferenceService"]),
        }
    return live, ready


def test_it_is_not_ready_while_any_model_has_lost_its_rows(bundle, monkeypatch):
    with serving(f"a={bundle.path}", f"b={bundle.path}") as server:
        assert probes(server) == (True, True)
        follower = server._service._followers["b"]
        with monkeypatch.context() as patch:
            lost = follower.current.view
            patch.setattr(follower, "refresh", lambda: False)
            patch.setattr(type(lost), "failed", property(lambda view: view is lost))
            assert probes(server) == (True, False)
            assert Client(server.url).send("/v2/models/a/ready")[0] == 200
        assert probes(server) == (True, True)


def test_grpc_health_needs_no_token_and_a_watch_ends_with_the_server(bundle):
    with serving(bundle.path, token="s3cret") as server:
        health = HealthStub(channel := grpc.insecure_channel(server.grpc_address))
        assert health.Check(HealthCheckRequest()).status == SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"))
        unknown = health.Watch(HealthCheckRequest(service="other"))
        assert next(unknown).status == HealthCheckResponse.SERVICE_UNKNOWN
        watch = health.Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
    with channel:
        assert [answer.status for answer in watch] == [NOT_SERVING]


@pytest.mark.parametrize(
    ("names", "wait", "reason"),
    [
        (None, True, "it does not exist"),
        (["lost+found"], False, "it is empty"),
        (["bundle.json"], False, "it has no version yet"),
    ],
)
def test_it_waits_for_a_first_version_live_and_not_ready(tmp_path, caplog, names, wait, reason):
    path = tmp_path / "later"
    for name in names or ():
        path.mkdir()
        (path / name).touch()
    server = serving(f"b={path}", wait=wait)
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(server.__enter__)
        try:
            until(lambda: f"waiting for '{path}': {reason}" in caplog.text)
            assert probes(server) == (True, False)
        finally:
            (path / "lost+found").unlink(missing_ok=True)
            Handmade(path).publish()
        starting.result()
    assert probes(server) == (True, True)
    assert Client(server.url).score() == (1, 111.5)
    server.__exit__()


def test_a_mistyped_path_is_not_waited_for(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(lt.LongtailError, match=r"typo is not a bundle: it does not exist.*--wait"):
        serving(f"a={empty}", f"b={tmp_path / 'typo'}").__enter__()
    with pytest.raises(lt.LongtailError, match="is not a bundle"):
        serving(f"a={empty}", f"b={tmp_path}", wait=True).__enter__()


@contextmanager
def as_process_1(*line):
    """Runs a command first in a new namespace of processes. Its `inner` is its id out here."""
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
    with subprocess.Popen([*unshare, *map(str, line)], stderr=subprocess.PIPE, text=True) as outer:
        try:
            children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children")
            until(children.read_text)
            outer.inner = int(children.read_text())
            yield outer
        finally:
            outer.kill()


def test_as_process_1_a_waiting_server_ends_on_sigterm(tmp_path):
    with as_process_1(*COMMAND, "serve", tmp_path / "later", "--wait", "--port", 0) as process:
        assert "waiting for" in process.stderr.readline()
        os.kill(process.inner, signal.SIGTERM)
        assert process.wait(60) == 0


def test_as_process_1_a_trainer_ends_on_sigterm_while_it_starts(tmp_path):
    flags = ["--follow", "--label", "y", "--out", tmp_path / "run"]
    (logs := tmp_path / "logs").mkdir()
    with as_process_1(sys.executable, "-m", "longtail", "train", logs, *flags) as process:
        until(lambda: "numpy" in Path(f"/proc/{process.inner}/maps").read_text())
        os.kill(process.inner, signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM


def test_as_process_1_a_second_signal_ends_it_at_once():
    script = """
import signal, time
from longtail.signals import StopRequest
with StopRequest():
    for _ in range(2):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.2)
"""
    with as_process_1(sys.executable, "-c", script) as process:
        assert process.wait(60) == 128 + signal.SIGTERM


def test_a_servers_dependencies_can_reach_s3_and_redis():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert {"redis", "s3fs"} <= {one.split(">")[0] for one in project["dependency-groups"]["serve"]}
