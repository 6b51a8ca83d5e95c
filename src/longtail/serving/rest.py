"""The HTTP routes."""

import re
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from longtail.serving.exchange import Exchange, refusing
from longtail.serving.metadata import describe
from longtail.serving.refusals import RefusedError, refusal_for, shown
from longtail.serving.service import SERVER, Service
from longtail.serving.version import Version

_SCORING = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer|/predict(?:/([^/]+))?")


def application(service: Service) -> ASGIApp:
    """Requests for scores pass Starlette by, as its layers cost as much as parsing one does."""
    others = _others(service)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if not (path := _SCORING.fullmatch(scope["path"])):
            return await others(scope, receive, send)
        if scope["method"] != "POST":
            wrong = JSONResponse(
                {"error": "scores are asked for with POST"}, 405, {"allow": "POST"}
            )
            return await wrong(scope, receive, send)
        exchange = Exchange(service, scope, receive, send)
        if path[1]:
            return await exchange.answer(path[1], partial(exchange.infer, path[2] or ""))
        return await exchange.answer(path[3] or service.default_model, exchange.predict)

    return dispatch


def _others(service: Service) -> Starlette:
    api, model = _Api(service), "/v2/models/{model}"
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


class _Api:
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
        text = generate_latest(self._service.metrics.registry)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def model(self, request: Request) -> Response:
        return JSONResponse(describe(request.path_params["model"], self._version(request)))

    async def model_ready(self, request: Request) -> Response:
        self._authorize(request)
        place = request.path_params
        self._service.check_ready(place["model"], place.get("version", ""))
        return JSONResponse({"name": place["model"], "ready": True})

    def _version(self, request: Request) -> Version:
        self._authorize(request)
        place = request.path_params
        return self._service.serving(place["model"], place.get("version", ""))

    def _authorize(self, request: Request) -> None:
        if self._options.token:
            self._service.authorize(request.headers.get("authorization", "").encode("latin-1"))


async def _fail(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusing(refusal_for(error))
    message = f"{error.detail}: {request.method} {shown(request.scope['path'])}"
    if error.status_code == 404:
        message += "; try POST /predict, GET /v2/models/NAME or GET /v2/health/ready"
    return JSONResponse({"error": message}, error.status_code, error.headers)
