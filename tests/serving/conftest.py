import shutil
import subprocess
import threading

import pytest
from serving.handmade import Client, Handmade, serving

from longtail.serving.sessions import OnnxSession


@pytest.fixture
def bundle(tmp_path):
    made = Handmade(tmp_path / "bundle")
    made.publish()
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """For tests that leave its bundle as it is."""
    made = Handmade(tmp_path_factory.mktemp("served") / "bundle")
    made.publish()
    with serving(made.path, max_rows=100, max_body_bytes=100_000) as running:
        yield running


@pytest.fixture
def client(server):
    return Client(server.url)


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, the dense network waits."""

    class Gate:
        open, reached = threading.Event(), threading.Event()

    run = OnnxSession.run

    def wait_and_run(session, inputs):
        if not Gate.open.is_set():
            Gate.reached.set()
            assert Gate.open.wait(60)
        return run(session, inputs)

    monkeypatch.setattr(OnnxSession, "run", wait_and_run)
    Gate.open.set()
    yield Gate
    Gate.open.set()


@pytest.fixture
def certificate(tmp_path):
    """The files of a certificate for 127.0.0.1, and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return cert, key
