"""S3 for tests: moto's server on loopback, behind a proxy that counts requests and injects faults.

with object_store() as store:
    bucket = store.bucket()  # "s3://NAME", for this process and those that it starts
    store.client.pipe(f"{bucket}/log.csv", b"...")  # As another program: past the proxy
    with store.failing("reset"):
        ...
"""

import contextlib
import functools
import http.client
import http.server
import logging
import os
import threading
import uuid

import s3fs

from longtail import outages

_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        store, line = self.server.store, f"{self.command} {self.path} {self.headers['Range']}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = store.fault_for(line)
        if fault == "silence":
            store.mended.wait()
        if fault in _CODES:
            error = f"<Error><Code>{_CODES[fault]}</Code><Message>{_CODES[fault]}</Message></Error>"
            return self.answer(fault, [("Content-Length", len(error))], error.encode())
        self.close_connection = bool(fault)
        if fault in ("reset", "silence"):
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", store.moto_port)) as moto:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            moto.request(self.command, self.path, body, headers)
            response = moto.getresponse()
            data = response.read()
        store.requests.append(line)
        store.bytes_sent += len(data)
        if fault != "lost answer":
            sent = data[: len(data) // 2] if fault == "half" else data
            self.answer(response.status, response.getheaders(), sent)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class ObjectStore:
    """The running store.

    Attributes:
        connect: the `prepare` for `forking.start`, whose processes do not inherit the environment.
        client: an s3fs file system that meets no fault and is not counted.
        requests: those that got through, such as "GET /bucket/key bytes=0-7".
        bytes_sent: in the answers to them.
        faults: how many requests have met one.
    """

    def __init__(self, moto_port, connect):
        self.connect = connect
        self.moto_port, self.requests, self.bytes_sent, self.faults = moto_port, [], 0, 0
        self.mended, self._rule = threading.Event(), None
        endpoint = f"http://127.0.0.1:{moto_port}"
        self.client = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)

    def bucket(self):
        """The URL of a new, empty one."""
        self.client.mkdir(url := f"s3://b{uuid.uuid4().hex[:12]}")
        return url

    @contextlib.contextmanager
    def failing(self, fault, when=lambda line: True, *, times=None):
        """Within the block, requests that `when` picks meet a fault, or the first `times` of them.

        A fault is a status (403, 500, 503), "reset" (the connection is closed), "silence" (it
        hangs), "half" (the answer breaks off) or "lost answer" (the request is carried out).
        """
        self.mended.clear()
        self.faults, self._rule = 0, (fault, when, times)
        try:
            yield
        finally:
            self.mend()

    def mend(self):
        """Ends the fault before its block does."""
        self._rule = None
        self.mended.set()

    def fault_for(self, line):
        fault, when, times = self._rule or (None, None, 0)
        if (times is not None and self.faults >= times) or not when(line):
            return None
        self.faults += 1
        return fault


def point_at(endpoint, client_retries=False):
    """Sends this process's S3 clients to `endpoint` for good, so that none ever looks elsewhere."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_REQUEST_CHECKSUM_CALCULATION="when_required",
        AWS_MAX_ATTEMPTS="5" if client_retries else "1",
    )
    s3fs.S3FileSystem.retries = 5 if client_retries else 1
    s3fs.S3FileSystem.clear_instance_cache()


def connect_impatiently(connect):
    """As a `prepare`: the process warns of an outage, and gives up after a signal, at once."""
    connect()
    outages.GRACE_SECONDS = outages._QUIET_SECONDS = 0.2


@contextlib.contextmanager
def object_store(*, client_retries=False):
    """Without `client_retries`, every fault gets past botocore and s3fs, and at once."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Proxy))
        connect = functools.partial(
            point_at, f"http://127.0.0.1:{proxy.server_port}", client_retries
        )
        connect()
        (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
        stack.callback(moto.stop)
        proxy.store = ObjectStore(moto.get_host_and_port()[1], connect)
        proxy.handle_error = lambda *_: None  # Clients hang up.
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(proxy.shutdown)
        yield proxy.store
