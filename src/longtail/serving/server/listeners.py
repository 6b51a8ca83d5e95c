"""The server: its two listeners, on an event loop in a thread of each process."""

import asyncio
import ipaddress
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

import grpc
import uvicorn
import uvloop

from longtail.errors import InvalidValueError
from longtail.files import reporting
from longtail.serving.refusals import log
from longtail.serving.server import limits, rest, rpc
from longtail.serving.server.connections import Connections
from longtail.serving.server.options import NamedBundle, ServerOptions
from longtail.serving.server.rpc import Health
from longtail.serving.server.service import Service
from longtail.serving.server.team import Team

_GRACE_SECONDS = 20  # For the requests that are under way when it is told to stop.
_LOOK_SECONDS = 0.05
_FEWEST_CONNECTIONS = 16  # That each process may have.
_HANDSHAKE_SECONDS = 2  # Short, since gRPC cannot close a silent connection to let a new one in.


class Server:
    """It listens first, so that it is live while it loads. The block is entered once it is ready.

    Attributes:
        url: Of the REST side.
        grpc_address: As `host:port`.
    """

    def __init__(self, bundles: Sequence[NamedBundle], options: ServerOptions) -> None:
        name, count = Counter(served.name for served in bundles).most_common(1)[0]
        if count > 1:
            raise InvalidValueError(
                f"{count} bundles are named {name!r}; name each one, as in a=BUNDLE b=OTHER"
            )
        self._bundles, self._options = bundles, options
        self._team, self._stack = Team(options.processes, len(bundles)), ExitStack()

    def __enter__(self) -> Self:
        options = self._options
        _check_tls(options)
        with ExitStack() as stack:
            self._socket = stack.enter_context(_listen(options.host, options.port))
            self._host, port = self._socket.getsockname()[:2]
            self.url = f"http{'s' if options.tls_cert else ''}://{_address(self._host, port)}"
            if not (options.token or ipaddress.ip_address(self._host).is_loopback):
                log.warning(
                    "anyone who can reach %s may use this server; consider a token", self.url
                )
            if options.grpc_port:  # gRPC would give no reason, or share it with another server.
                _listen(self._host, options.grpc_port, "--grpc-port").close()
            stack.callback(self._team.stopping.set)
            self._team.fork(self._help)
            self._start(stack)
            self._service.load()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stops listening, and answers the requests that it has."""
        self._stack.close()

    def _help(self) -> None:
        """The life of each process but the leader."""
        team = self._team
        self._socket.close()
        while not (team.grpc_port or team.stopping):
            time.sleep(_LOOK_SECONDS)
        if team.grpc_port:
            with ExitStack() as stack:
                self._start(stack)
                while not team.stopping:
                    time.sleep(_LOOK_SECONDS)

    def _start(self, stack: ExitStack) -> None:
        """Runs this process's loop until the stack is closed."""
        self._service = Service(self._bundles, self._options, self._team)
        stack.callback(self._service.close)
        listening: Future[None] = Future()
        stopping: Future[None] = Future()
        main = self._main(listening, stopping)
        thread = threading.Thread(target=uvloop.run, args=[main], daemon=True)
        thread.start()
        stack.callback(self._stop, thread, stopping)
        listening.result()

    def _stop(self, thread: threading.Thread, stopping: "Future[None]") -> None:
        self._team.stopping.set()
        stopping.set_result(None)
        thread.join()

    async def _main(self, listening: "Future[None]", stopping: "Future[None]") -> None:
        team, takers = self._team, self._options.grpc_processes
        try:
            most_http, most_grpc = limits.connections()
            http = self._http()
            remote = await self._grpc(most_grpc // takers) if team.rank < takers else None
        except Exception as error:
            listening.set_exception(error)
            return
        serving = asyncio.create_task(http.serve([]))
        connections = Connections(http, team, max(most_http // team.size, _FEWEST_CONNECTIONS))
        team.listen({"connection": connections.take, **self._service.handlers()})
        if not team.rank:
            connections.listen(self._socket)
        listening.set_result(None)
        await asyncio.wrap_future(stopping)
        connections.stop_listening()
        http.should_exit = True
        await asyncio.gather(serving, *([remote.stop(_GRACE_SECONDS)] if remote else []))
        await asyncio.to_thread(self._service.close)  # The workers report to this loop.

    def _http(self) -> uvicorn.Server:
        options = self._options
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
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        config.load()
        return uvicorn.Server(config)

    async def _grpc(self, connections: int) -> grpc.aio.Server:
        options, host = self._options, self._host
        settings = {
            "grpc.so_reuseport": int(options.grpc_processes > 1),
            "grpc.max_receive_message_length": options.max_body_bytes,
            "grpc.max_allowed_incoming_connections": connections,
            "grpc.server_handshake_timeout_ms": 1000 * _HANDSHAKE_SECONDS,
            "grpc.max_connection_idle_ms": 1000 * limits.IDLE_SECONDS,
            # A fixed window, so that a message that is not being read stays with its client.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": 256 << 10,
            "grpc.http2.max_frame_size": 1 << 20,  # The probe would have raised it from 16 kB.
        }
        handlers = [rpc.handler(self._service), Health(self._service).handler()]
        server = grpc.aio.server(handlers=handlers, options=list(settings.items()))
        address = _address(host, int(self._team.grpc_port) or options.grpc_port)
        if options.tls_cert and options.tls_key:
            pair = (options.tls_key.read_bytes(), options.tls_cert.read_bytes())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
        self.grpc_address = _address(host, port)
        await server.start()
        self._team.grpc_port.set(port)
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
