"""The HTTP routes, and the path of one request for scores from its headers to its answer."""

import io
import re
import time
import zlib
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from longtail.errors import InvalidValueError
from longtail.serving.refusals import Refusal, RefusedError, refusal_for, shown
from longtail.serving.server.bodies import HEADER_LENGTH, InferCall, answer_rows, parse_rows
from longtail.serving.server.budget import MemoryClaim, json_cost
from longtail.serving.server.finding import FindCall
from longtail.serving.server.service import SERVER, Service
from longtail.serving.server.tensors import describe

_PIECE = 256 << 10  # Inflated in one turn of the loop.
_BUFFERED = 64 << 10  # The loop takes this much of an answer without waiting for the client.
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_ADVICE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_LENGTH = HEADER_LENGTH.encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")

_Answer = tuple[bytes, list[tuple[bytes, bytes]]]
_SCORING = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer|/(predict|recommend|similar)(?:/([^/]+))?"
)


def _error_response(refusal: Refusal) -> Response:
    return JSONResponse({"error": refusal.message}, refusal.status, _ADVICE.get(refusal.status))


class ScoringRequest:
    """One HTTP request for scores."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._options, self._since = service.options, time.perf_counter()

    async def answer(self, model: str, score: Callable[[str, bytes], Awaitable[_Answer]]) -> None:
        """Reads the body, scores it and replies. What it can refuse unread, it does."""
        with MemoryClaim(self._service.budget) as claim:
            try:
                self._service.authorize(self._headers.get(b"authorization", b""))
                self._service.admit(model)
                body, headers = await score(model, await self._body(claim))
                claim.resize(len(body))
            except Exception as error:
                refusal = self._service.failure(model, "http", error)
            else:
                return await self._reply(body, headers)
        return await _error_response(refusal)(self._scope, self._receive, self._send)

    async def infer(self, version: str, model: str, body: bytes) -> _Answer:
        call = InferCall(body, self._headers.get(_LENGTH), self._options.max_rows)
        scores = await self._service.score(
            model, version, call.parse, call.cost, "http", self._since
        )
        answer, length = call.answer(model, scores)
        return answer, [_JSON] if length is None else [_BINARY, (_LENGTH, b"%d" % length)]

    async def predict(self, model: str, body: bytes) -> _Answer:
        parse = partial(parse_rows, body, self._options.max_rows)
        scores = await self._service.score(model, "", parse, json_cost(body), "http", self._since)
        return answer_rows(scores), [_JSON]

    async def find(self, kind: str, model: str, body: bytes) -> _Answer:
        return await FindCall(self._service, kind, self._since).answer(model, body), [_JSON]

    async def _reply(self, body: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        headers.append((b"content-length", b"%d" % len(body)))
        large = len(body) > _BUFFERED
        if not large and self._scope["extensions"]["reply"]["send"](headers, body):
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": large})
        if large:  # This waits for the client to read, and so keeps the claim until it has.
            await self._send({"type": "http.response.body"})

    async def _body(self, claim: MemoryClaim) -> bytes:
        """Receives the body and inflates it. `claim` grows with what has really come."""
        self._check_size(int(self._headers.get(b"content-length", 0)))
        encoding = self._headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise RefusedError(415, f"the content-encoding is {shown(encoding)}; use gzip, or none")
        inflater = None if encoding == "identity" else zlib.decompressobj(_EITHER_HEADER)
        body, received, more = io.BytesIO(), 0, True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise RefusedError(408, "the connection ended before the body did")
            data, more = message["body"], message["more_body"]
            self._check_size(received := received + len(data))
            if inflater is None:
                claim.resize(received)
                body.write(data)
                continue
            while not inflater.eof:
                try:
                    written = body.write(inflater.decompress(data, _PIECE))
                except zlib.error as error:
                    raise InvalidValueError(f"the body is not {encoding}: {error}") from None
                self._check_size(body.tell())
                claim.resize(body.tell() + len(data := inflater.unconsumed_tail))
                if written < _PIECE:
                    break
                await self._service.budget.take_turn()
        if inflater and not inflater.eof:
            raise InvalidValueError(f"the {encoding} body is cut short")
        return body.getvalue()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            raise RefusedError(413, f"the body is over {limit:,} bytes; send fewer rows at a time")


def application(service: Service) -> ASGIApp:
    """Makes the ASGI app. Scoring bypasses Starlette, whose layers cost as much as parsing."""
    status_app = _status_app(service)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if not (path := _SCORING.fullmatch(scope["path"])):
            return await status_app(scope, receive, send)
        if scope["method"] != "POST":
            wrong = JSONResponse(
                {"error": "scores are asked for with POST"}, 405, {"allow": "POST"}
            )
            return await wrong(scope, receive, send)
        request = ScoringRequest(service, scope, receive, send)
        if path[1]:
            return await request.answer(path[1], partial(request.infer, path[2] or ""))
        score = request.predict if path[3] == "predict" else partial(request.find, path[3])
        return await request.answer(path[4] or service.default_model, score)

    return dispatch


def _status_app(service: Service) -> Starlette:
    api, model = _RestApi(service), "/v2/models/{model}"
    versioned = model + "/versions/{version}"
    gets = {
        "/v2/health/live": api.live,
        "/v2/health/ready": api.ready,
        "/v2": api.server,
        "/metrics": api.metrics,
        **dict.fromkeys([model, versioned], api.model),
        **dict.fromkeys([f"{model}/ready", f"{versioned}/ready"], api.model_ready),
    }
    routes = [Route(path, handler, methods=["GET"]) for path, handler in gets.items()]
    return Starlette(routes=routes, exception_handlers={HTTPException: _fail, RefusedError: _fail})


class _RestApi:
    def __init__(self, service: Service) -> None:
        self._service, self._options = service, service.options

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = self._service.ready
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def server(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(SERVER)

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        text = await self._service.metrics.text()
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def model(self, request: Request) -> Response:
        self._authorize(request)
        name, version = request.path_params["model"], request.path_params.get("version", "")
        return JSONResponse(describe(name, self._service.serving(name, version)))

    async def model_ready(self, request: Request) -> Response:
        self._authorize(request)
        place = request.path_params
        self._service.check_ready(place["model"], place.get("version", ""))
        return JSONResponse({"name": place["model"], "ready": True})

    def _authorize(self, request: Request) -> None:
        if self._options.token:
            self._service.authorize(request.headers.get("authorization", "").encode("latin-1"))


async def _fail(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _error_response(refusal_for(error))
    message = f"{error.detail}: {request.method} {shown(request.scope['path'])}"
    if error.status_code == 404:
        message += "; try POST /predict, GET /v2/models/NAME or GET /v2/health/ready"
    return JSONResponse({"error": message}, error.status_code, error.headers)
