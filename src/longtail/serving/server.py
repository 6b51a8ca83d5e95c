"""The server: its two listeners, on an event loop in a thread of its own."""

import asyncio
import ipaddress
import socket
import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

import grpc
import uvicorn
import uvloop

from longtail.errors import InvalidValueError
from longtail.files import reporting
from longtail.serving import rest, rpc
from longtail.serving.options import Served, ServerOptions
from longtail.serving.refusals import log
from longtail.serving.service import Service

_GRACE_SECONDS = 20  # For the requests that are under way when it is told to stop.
_IDLE_SECONDS = 75  # Longer than load balancers keep a connection, so that they close it first.


class Server:
    """It listens first, so that it is live while it loads. The block is entered once it is ready.

    Attributes:
        url: Of the REST side.
        grpc_address: As `host:port`.
    """

    def __init__(self, bundles: Sequence[Served], options: ServerOptions) -> None:
        self._bundles, self._options = bundles, options
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        _check_tls(self._options)
        with ExitStack() as stack:
            self._socket = stack.enter_context(_listen(self._options.host, self._options.port))
            self._service = Service(self._bundles, self._options)
            stack.callback(self._service.close)
            listening: Future[None] = Future()
            thread = threading.Thread(target=uvloop.run, args=[self._main(listening)], daemon=True)
            thread.start()
            stack.callback(thread.join)
            listening.result()
            stack.callback(self._loop.call_soon_threadsafe, self._stopping.set)
            self._service.load()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stops listening, and answers the requests that it has."""
        self._service.started = False
        self._stack.close()

    async def _main(self, listening: "Future[None]") -> None:
        try:
            self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
            http, remote = self._http(), self._grpc()
            await remote.start()
        except Exception as error:
            listening.set_exception(error)
            return
        serving = asyncio.create_task(http.serve([self._socket]))
        listening.set_result(None)
        await self._stopping.wait()
        http.should_exit = True
        await asyncio.gather(serving, remote.stop(_GRACE_SECONDS))
        await asyncio.to_thread(self._service.close)  # The workers report to this loop.

    def _http(self) -> uvicorn.Server:
        options, (host, port) = self._options, self._socket.getsockname()[:2]
        self.url = f"http{'s' if options.tls_cert else ''}://{_address(host, port)}"
        if not (options.token or ipaddress.ip_address(host).is_loopback):
            log.warning("anyone who can reach %s may use this server; consider a token", self.url)
        config = uvicorn.Config(
            rest.application(self._service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        config.load()
        return uvicorn.Server(config)

    def _grpc(self) -> grpc.aio.Server:
        options, host = self._options, self._socket.getsockname()[0]
        settings = {
            "grpc.so_reuseport": 0,  # Or else a second server would silently take half the calls.
            "grpc.max_receive_message_length": options.max_body_bytes,
        }
        server = grpc.aio.server(
            handlers=[rpc.handler(self._service)], options=list(settings.items())
        )
        if options.grpc_port:
            _listen(host, options.grpc_port, "--grpc-port").close()  # gRPC's errors give no reason.
        address = _address(host, options.grpc_port)
        if options.tls_cert and options.tls_key:
            pair = (options.tls_key.read_bytes(), options.tls_cert.read_bytes())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
        self.grpc_address = _address(host, port)
        return server


def _listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InvalidValueError(
            f"cannot listen on {_address(host, port)}: {reason}; choose another {flag} or --host"
        ) from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_tls(options: ServerOptions) -> None:
    if options.tls_cert:
        with reporting(
            "use the PEM certificate and key", f"{options.tls_cert} and {options.tls_key}"
        ):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.tls_cert, options.tls_key, password="")
