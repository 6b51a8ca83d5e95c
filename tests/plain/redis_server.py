"""A real Redis or Valkey server on loopback, for as long as a test needs it."""

import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
import redis


@contextmanager
def redis_server(*options, port=None):
    """Gives its URL, a client and the process. `port` is that of one that has ended."""
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("neither redis-server nor valkey-server is installed")
    if not port:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not _listens(port):
                assert process.poll() is None
                time.sleep(0.01)
            url = f"redis://127.0.0.1:{port}"
            yield url, redis.Redis.from_url(url), process
        finally:
            process.kill()


class Restartable(ExitStack):
    """A server that comes back at the same address, with the snapshot of `client.save()`."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._port = folder, None
        self.start()

    def start(self):
        server = redis_server("--dir", str(self._folder), port=self._port)
        self.url, self.client, _ = self.enter_context(server)
        self._port = int(self.url.rpartition(":")[2])

    stop = ExitStack.close


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
