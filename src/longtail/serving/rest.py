"""The HTTP routes."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from longtail.errors import InvalidValueError
from longtail.serving.bodies import HEADER_LENGTH, InferCall, answer_rows, parse_rows
from longtail.serving.metadata import describe
from longtail.serving.refusals import Refusal, RefusedError, refusal_for, shown
from longtail.serving.service import SERVER, Service
from longtail.serving.version import Version

_BODY_SECONDS = 30
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

_Scorer = Callable[[Request, str, bytes, float], Awaitable[Response]]


def application(service: Service) -> Starlette:
    api, model = _Api(service), "/v2/models/{model}"
    versioned = model + "/versions/{version}"
    infer, predict = partial(api.scoring, api.infer), partial(api.scoring, api.predict)
    posts = {
        f"{model}/infer": infer,
        "/predict": predict,
        "/predict/{model}": predict,
        f"{versioned}/infer": infer,
    }
    gets = {
        "/v2/health/live": api.live,
        "/v2/health/ready": api.ready,
        "/v2": api.server,
        "/metrics": api.metrics,
        **dict.fromkeys([model, versioned], api.model),
        **dict.fromkeys([f"{model}/ready", f"{versioned}/ready"], api.model_ready),
    }
    routes = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, handler, methods=["GET"]) for path, handler in gets.items()]
    return Starlette(routes=routes, exception_handlers={HTTPException: _fail, RefusedError: _fail})


class _Api:
    def __init__(self, service: Service) -> None:
        self._service, self._options = service, service.options

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        return JSONResponse({"ready": self._service.ready}, 200 if self._service.ready else 503)

    async def server(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(SERVER)

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        text = generate_latest(self._service.metrics.registry)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def model(self, request: Request) -> Response:
        return JSONResponse(describe(request.path_params["model"], self._version(request)))

    async def model_ready(self, request: Request) -> Response:
        self._version(request)
        return JSONResponse({"name": request.path_params["model"], "ready": True})

    async def scoring(self, scorer: _Scorer, request: Request) -> Response:
        """Whatever can be refused without the body is, before that is read."""
        since = time.perf_counter()
        name = request.path_params.get("model", self._service.default_model)
        try:
            self._authorize(request)
            self._service.admit(name)
            return await scorer(request, name, await self._body(request), since)
        except Exception as error:
            return _refuse(self._service.failure(name, "http", error))

    async def infer(self, request: Request, name: str, body: bytes, since: float) -> Response:
        call = InferCall(body, request.headers.get(HEADER_LENGTH), self._options.max_rows)
        version = request.path_params.get("version", "")
        scores = await self._service.score(name, version, call.parse, "http", since)
        answer, length = call.answer(name, scores)
        if length is None:
            return Response(answer, media_type="application/json")
        return Response(answer, 200, {HEADER_LENGTH: str(length)}, "application/octet-stream")

    async def predict(self, request: Request, name: str, body: bytes, since: float) -> Response:
        parse = partial(parse_rows, body, self._options.max_rows)
        scores = await self._service.score(name, "", parse, "http", since)
        return Response(answer_rows(scores), media_type="application/json")

    def _version(self, request: Request) -> Version:
        self._authorize(request)
        place = request.path_params
        return self._service.serving(place["model"], place.get("version", ""))

    def _authorize(self, request: Request) -> None:
        if self._options.token:
            self._service.authorize(request.headers.get("authorization", "").encode("latin-1"))

    async def _body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    self._check_size(size := size + len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            raise RefusedError(408, f"the body took over {_BODY_SECONDS} seconds") from None
        except ClientDisconnect:
            raise InvalidValueError("the client left before the end of its body") from None
        encoding = request.headers.get("content-encoding", "identity").lower()
        body = b"".join(chunks)
        return body if encoding == "identity" else self._inflated(body, encoding)

    def _inflated(self, body: bytes, encoding: str) -> bytes:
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


def _refuse(refusal: Refusal) -> Response:
    return JSONResponse({"error": refusal.message}, refusal.status, _HEADERS.get(refusal.status))


async def _fail(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _refuse(refusal_for(error))
    message = f"{error.detail}: {request.method} {shown(request.scope['path'])}"
    return JSONResponse({"error": message}, error.status_code, error.headers)
