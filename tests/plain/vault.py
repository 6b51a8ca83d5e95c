"""Places that need a secret: a web server on loopback, and a file system for `vault://` URLs."""

import contextlib
import functools
import http.server
import io
import threading
from base64 import b64encode
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem


class _Handler(http.server.SimpleHTTPRequestHandler):
    """Takes `me:SECRET@`, or `sig=SECRET` in the query. `/get?file=NAME` is the file NAME."""

    def send_head(self):
        query, secret = parse_qs(urlsplit(self.path).query), self.server.secret
        basic = "Basic " + b64encode(f"me:{secret}".encode()).decode()
        if query.get("sig") != [secret] and self.headers["Authorization"] != basic:
            return self.send_error(403)
        self.path = f"/{query['file'][0]}" if "file" in query else self.path
        file, wanted = Path(self.translate_path(self.path)), self.headers["Range"]
        if not (wanted and file.is_file()):
            return super().send_head()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        part = file.read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        return io.BytesIO(part)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def guarded_server(folder, secret):
    """Its `secret` can be changed, and `host` is where it listens."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.secret, server.host = secret, f"127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # Clients hang up once they have the headers.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Vault(fsspec.AbstractFileSystem):
    """`vault://me:SECRET@host/PATH` and `vault://host/PATH?sig=SECRET` are the local /PATH."""

    protocol = "vault"

    def __init__(self, secret):
        if not secret.startswith("hunter"):
            raise PermissionError("wrong secret")
        super().__init__()
        local = LocalFileSystem(auto_mkdir=True)
        for name in ("ls", "info", "_open", "makedirs", "rm_file", "rmdir", "mv"):
            setattr(self, name, getattr(local, name))

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path

    @staticmethod
    def _get_kwargs_from_urls(url):
        parts = urlsplit(url)
        return {"secret": parts.password or parts.query.removeprefix("sig=")}


fsspec.register_implementation("vault", Vault, clobber=True)
