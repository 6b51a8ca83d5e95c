"""The gRPC methods."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from longtail.errors import InvalidValueError
from longtail.serving.messages import SERVICE, message
from longtail.serving.metadata import describe
from longtail.serving.refusals import RefusedError, refusal_for, shown
from longtail.serving.service import SERVER, Query, Service
from longtail.serving.tensors import cells_of
from longtail.serving.version import Version
from longtail.serving.workers import Scores

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    503: grpc.StatusCode.UNAVAILABLE,
}
_OPEN_TO_ALL = ("ServerLive", "ServerReady")

_Method = Callable[[Service, Any], Awaitable[dict[str, Any]]]


def handler(service: Service) -> grpc.GenericRpcHandler:
    methods: dict[str, _Method] = {
        "ServerLive": _live,
        "ServerReady": _ready,
        "ServerMetadata": _server,
        "ModelReady": _model_ready,
        "ModelMetadata": _model,
        "ModelInfer": _infer,
    }
    wrapped = {name: _wrapped(service, name, method) for name, method in methods.items()}
    return grpc.method_handlers_generic_handler(SERVICE, wrapped)


def _wrapped(service: Service, name: str, method: _Method) -> Any:
    """It parses the bytes itself, since gRPC would report a bad message as the server's fault."""
    request_type, response_type = message(f"{name}Request"), message(f"{name}Response")

    async def call(data: bytes, context: Any) -> Any:
        request = request_type()
        try:
            if service.options.token and name not in _OPEN_TO_ALL:
                header = dict(context.invocation_metadata()).get("authorization", "")
                service.authorize(header.encode(errors="replace"))
            try:
                request.ParseFromString(data)
            except DecodeError:
                raise InvalidValueError(f"the message is not a {name}Request") from None
            return response_type(**await method(service, request)).SerializeToString()
        except Exception as error:
            scoring = method is _infer
            status, why = (
                service.failure(request.model_name, "grpc", error)
                if scoring
                else refusal_for(error)
            )
        await context.abort(_CODES.get(status, grpc.StatusCode.INTERNAL), why)

    return grpc.unary_unary_rpc_method_handler(call)


async def _live(service: Service, request: Any) -> dict[str, Any]:
    return {"live": True}


async def _ready(service: Service, request: Any) -> dict[str, Any]:
    return {"ready": service.ready}


async def _server(service: Service, request: Any) -> dict[str, Any]:
    return SERVER


async def _model(service: Service, request: Any) -> dict[str, Any]:
    return describe(request.name, service.serving(request.name, request.version))


async def _model_ready(service: Service, request: Any) -> dict[str, Any]:
    try:
        service.serving(request.name, request.version)
    except RefusedError:
        return {"ready": False}
    return {"ready": True}


async def _infer(service: Service, request: Any) -> dict[str, Any]:
    since, name = time.perf_counter(), request.model_name
    parse = partial(parse_infer, request, service.options.max_rows)
    scores = await service.score(name, request.model_version, parse, "grpc", since)
    head = {"model_name": name, "model_version": str(scores.version), "id": request.id}
    return head | _outputs(scores, raw=bool(request.raw_input_contents))


def parse_infer(request: Any, max_rows: int, version: Version) -> Query:
    raws, inputs = request.raw_input_contents, request.inputs
    if raws and len(raws) != len(inputs):
        raise InvalidValueError(
            f"there are {len(inputs)} inputs, but {len(raws)} raw_input_contents"
        )
    columns: dict[str, Any] = {}
    for number, tensor in enumerate(inputs):
        if (name := tensor.name) in columns:
            raise InvalidValueError(f"the input {shown(name)} is given twice")
        contents = raws[number] if raws else _typed(tensor)
        columns[name] = cells_of(name, tensor.datatype, tensor.shape[:], contents, max_rows)
    outputs = [output.name for output in request.outputs] or list(version.layout.outputs)
    return Query(columns, columns, outputs)


def _typed(tensor: Any) -> Any:
    """FP32 stays FP32, so that an id which it has rounded is refused."""
    contents = tensor.contents
    if tensor.datatype == "FP32":
        return np.array(contents.fp32_contents, "<f4").tobytes()
    return [value for _, values in contents.ListFields() for value in values]


def _outputs(scores: Scores, raw: bool) -> dict[str, Any]:
    """In the form that the inputs came in."""
    arrays = scores.outputs
    outputs: list[dict[str, Any]] = [
        {"name": n, "datatype": "FP32", "shape": array.shape} for n, array in arrays.items()
    ]
    if raw:
        return {"outputs": outputs, "raw_output_contents": [a.tobytes() for a in arrays.values()]}
    for output, array in zip(outputs, arrays.values(), strict=True):
        output["contents"] = {"fp32_contents": array.ravel().tolist()}
    return {"outputs": outputs}
