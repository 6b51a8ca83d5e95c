"""One HTTP request for scores, from its headers to its answer."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from longtail.errors import InvalidValueError
from longtail.serving.bodies import HEADER_LENGTH, InferCall, answer_rows, parse_rows
from longtail.serving.refusals import Refusal, RefusedError, shown
from longtail.serving.service import Service

_BODY_SECONDS = 30
_ADVICE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_LENGTH = HEADER_LENGTH.encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")

_Answer = tuple[bytes, list[tuple[bytes, bytes]]]


def refusing(refusal: Refusal) -> Response:
    return JSONResponse({"error": refusal.message}, refusal.status, _ADVICE.get(refusal.status))


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._options, self._since = service.options, time.perf_counter()

    async def answer(self, model: str, score: Callable[[str, bytes], Awaitable[_Answer]]) -> None:
        """Whatever can be refused without the body is, before that is read."""
        try:
            self._service.authorize(self._headers.get(b"authorization", b""))
            self._service.admit(model)
            body, headers = await score(model, self._decoded(await self._body()))
        except Exception as error:
            refusal = refusing(self._service.failure(model, "http", error))
            return await refusal(self._scope, self._receive, self._send)
        headers.append((b"content-length", b"%d" % len(body)))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return await self._send({"type": "http.response.body", "body": body})

    async def infer(self, version: str, model: str, body: bytes) -> _Answer:
        call = InferCall(body, self._headers.get(_LENGTH), self._options.max_rows)
        scores = await self._service.score(model, version, call.parse, "http", self._since)
        answer, length = call.answer(model, scores)
        return answer, [_JSON] if length is None else [_BINARY, (_LENGTH, b"%d" % length)]

    async def predict(self, model: str, body: bytes) -> _Answer:
        parse = partial(parse_rows, body, self._options.max_rows)
        scores = await self._service.score(model, "", parse, "http", self._since)
        return answer_rows(scores), [_JSON]

    async def _body(self) -> bytes:
        self._check_size(int(self._headers.get(b"content-length", 0)))
        chunks, size, more = [], 0, True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while more:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise InvalidValueError("the client left before the end of its body")
                    chunks.append(message["body"])
                    self._check_size(size := size + len(chunks[-1]))
                    more = message["more_body"]
        except TimeoutError:
            raise RefusedError(408, f"the body took over {_BODY_SECONDS} seconds") from None
        return b"".join(chunks)

    def _decoded(self, body: bytes) -> bytes:
        encoding = self._headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        if encoding == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise RefusedError(415, f"the content-encoding is {shown(encoding)}; use gzip, or none")
        inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Either header.
        try:
            plain = inflater.decompress(body, self._options.max_body_bytes + 1)
        except zlib.error as error:
            raise InvalidValueError(f"the body is not {encoding}: {error}") from None
        self._check_size(len(plain))
        if not inflater.eof:
            raise InvalidValueError(f"the {encoding} body is cut short")
        return plain

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            raise RefusedError(413, f"the body is over {limit:,} bytes; send fewer rows at a time")
