"""HTTP connections: how many there may be, and how much and how slowly each may send."""

import asyncio
import math
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter, sub

import uvicorn
from pydantic_core import to_json
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from longtail.serving.refusals import Refusal, RefusedError, log
from longtail.serving.server import limits
from longtail.serving.server.team import Team

Headers = list[tuple[bytes, bytes]]

_MOST_HEADERS, _MOST_PIPELINED = 100, 128
_LINGER_SECONDS = 2  # To close while a client is still sending would lose it the refusal.
_SWEEP_SECONDS, _WARNING_SECONDS = 0.25, 60
_ACCEPTS = 8  # In one turn of the loop. Those that they push out take a few turns to close.

_LONG = Refusal(431, f"a request may have {_MOST_HEADERS} headers, in {limits.HEAD_BYTES:,} bytes")
_PIPELINED = Refusal(429, "too many requests were sent ahead; wait for their answers")
_MALFORMED = Refusal(400, "the request is not valid HTTP")
_CROWDED = Refusal(503, "the server has too many connections; try again shortly")
_LATE = Refusal(
    408, f"headers must arrive in {limits.HEAD_SECONDS} s, and a body in {limits.BODY_SECONDS} s"
)


def _reply(alive: "weakref.ref[RequestResponseCycle]", headers: Headers, body: bytes) -> bool:
    """Sends a whole answer in one packet, where ASGI takes two. Says whether it could."""
    cycle = alive()
    if cycle is None or cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    lines = map(b"%b: %b\r\n".__mod__, cycle.default_headers + headers)
    cycle.transport.write(b"".join([STATUS_LINE[200], *lines, b"\r\n", body]))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True


class _Flow(FlowControl):
    """Reads no more while requests that were sent ahead wait their turn."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if not self._waiting:
            super().resume_reading()


class _Connection(HttpToolsProtocol):
    """uvicorn's protocol, with a deadline for the client's next step and a bound on headers."""

    def __init__(self, server: uvicorn.Server, gone: Callable[["_Connection"], None]) -> None:
        super().__init__(server.config, server.server_state, {})
        self._gone = gone
        self._unparsed = 0  # Bytes since the end of a head or a piece of a body.
        self._refusal: Refusal | None = None
        self._idle = False
        self._allow(limits.HEAD_SECONDS)

    @property
    def due(self) -> float:
        """When the client's time is up. It is infinite while the next step is the server's."""
        cycle = self.cycle
        working = cycle and not (cycle.response_complete or (cycle.more_body and not self.pipeline))
        if working and not (self._refusal or self.flow.write_paused):
            return math.inf
        return self._due

    def open(self, peer: socket.socket, tls: ssl.SSLContext | None) -> None:
        async def connect() -> None:
            try:
                await self.loop.connect_accepted_socket(lambda: self, peer, ssl=tls)
            except OSError:  # The TLS handshake failed.
                self._gone(self)

        self._peer, self._opening = peer, self.loop.create_task(connect())

    def drop(self, refusal: Refusal) -> None:
        """Closes it now. A client that is owed an answer is told why."""
        self._gone(self)
        if self.transport is None:
            with suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
            return
        if not (self._idle or self._refusal or self.flow.write_paused):
            self._refuse(refusal)
        self.transport.close()
        self.loop.call_soon(self.transport.abort)  # Or it would wait for the client to read.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        start = 0
        while start < len(data) and not self._refusal:
            piece = data[start : start + limits.HEAD_BYTES - self._unparsed]
            start += len(piece)
            self._unparsed += len(piece)
            super().data_received(piece)
            if self._unparsed >= limits.HEAD_BYTES or len(self.headers or ()) > _MOST_HEADERS:
                self._refuse(_LONG)

    def on_message_begin(self) -> None:
        self._allow(limits.HEAD_SECONDS)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.headers) > _MOST_HEADERS or len(self.pipeline) >= _MOST_PIPELINED:
            self._refuse(refusal := _LONG if len(self.headers) > _MOST_HEADERS else _PIPELINED)
            raise RefusedError(*refusal)  # It stops the parser.
        self._unparsed = 0
        self._allow(limits.BODY_SECONDS)
        super().on_headers_complete()
        self.scope["extensions"] = {"reply": {"send": partial(_reply, weakref.ref(self.cycle))}}

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._allow(limits.IDLE_SECONDS, idle=not self.pipeline)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._allow(limits.BODY_SECONDS)
        super().pause_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(_MALFORMED)

    def _allow(self, seconds: float, idle: bool = False) -> None:
        if not self._refusal:
            self._due, self._idle = time.monotonic() + seconds, idle

    def _refuse(self, refusal: Refusal) -> None:
        """Sends the last answer, and throws away whatever else comes."""
        if self._refusal:
            return
        self._allow(_LINGER_SECONDS)
        self._refusal, self.headers = refusal, []
        if self.transport.is_closing():
            return
        body = to_json({"error": refusal.message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[refusal.status] + head % len(body) + body)
        if self.cycle and not self.cycle.response_complete:
            self.transport.close()
        else:
            self.flow.resume_reading()


class Connections:
    """Accepts for a uvicorn server, which would neither count nor time a TLS handshake.

    With `most` open here, each new one pushes out the one whose deadline is nearest: a silent one
    before one that is slow with a body, and that before an idle one.
    """

    def __init__(self, server: uvicorn.Server, team: Team, most: int) -> None:
        self._server, self._team, self._most = server, team, most
        self._listener: socket.socket | None = None
        self._open: dict[_Connection, None] = {}  # From the oldest.
        self._given = [0] * team.size
        self._loop, self._warned = asyncio.get_running_loop(), -math.inf
        self._sweep()

    def listen(self, listener: socket.socket) -> None:
        """Accepts connections, and gives each to the process that has the fewest."""
        listener.setblocking(False)
        self._listener = listener
        self._loop.add_reader(listener, self._accept, listener)

    def stop_listening(self) -> None:
        if listener := self._listener:
            self._listener = None
            self._loop.remove_reader(listener)
            listener.close()

    def take(self, peer: socket.socket) -> None:
        """Serves a connection in this process."""
        if len(self._open) >= self._most and not self._make_room():
            self._team.closed.add(1)
            peer.close()
            return
        self._open[connection := _Connection(self._server, self._forget)] = None
        connection.open(peer, self._server.config.ssl)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS):
            try:
                peer = listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # Out of descriptors or memory. The next sweep tries again.
                self._warn(f"cannot accept a connection: {error.strerror}")
                self._loop.remove_reader(listener)
                return
            self._given[self._give(peer)] += 1

    def _give(self, peer: socket.socket) -> int:
        """Returns the process that has it now."""
        counts = list(map(sub, self._given, self._team.closed.parts))
        if rank := counts.index(min(counts)):
            with suppress(OSError):  # It is too far behind to take any more.
                self._team.send(rank, "connection", peer)
                return rank
        self.take(peer)
        return 0

    def _make_room(self) -> bool:
        """Closes one, unless all are being served. The newest have had no time to send yet."""
        self._warn(f"{self._most:,} HTTP connections are open, so the stalest are being closed")
        stalest = min(islice(self._open, self._most * 3 // 4), key=attrgetter("due"))
        if stalest.due == math.inf:
            return False
        stalest.drop(_CROWDED)
        return True

    def _forget(self, connection: _Connection) -> None:
        if connection in self._open:
            del self._open[connection]
            self._team.closed.add(1)

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        if self._listener:
            self.listen(self._listener)
        now = time.monotonic()
        for connection in [one for one in self._open if one.due < now]:
            connection.drop(_LATE)

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning("%s", message)
