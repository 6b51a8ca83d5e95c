"""The gRPC methods: the Open Inference Protocol's, and the health check, which needs no token."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from longtail.errors import InvalidValueError
from longtail.serving.refusals import Refusal, RefusedError, refusal_for, shown
from longtail.serving.server.arrivals import MessageGate
from longtail.serving.server.budget import MemoryClaim, message_cost
from longtail.serving.server.service import SERVER, Query, Service
from longtail.serving.server.tensors import cells_of, describe, typed_cells_of
from longtail.serving.server.workers import Scores
from longtail.serving.version import Version

SERVICE = "inference.GRPCInferenceService"
DESCRIPTORS = descriptor_pb2.FileDescriptorSet.FromString(
    resources.files(__package__).joinpath("protocol.binpb").read_bytes()
)

# A pool of their own, since clients' libraries put the same names in the default one.
_CLASSES = message_factory.GetMessages(DESCRIPTORS.file, descriptor_pool.DescriptorPool())
_FP32_TAG = 6 << 3 | 2  # The field's number, and that a length follows.
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_READINESS, _LIVENESS = ("", "readiness", SERVICE), "liveness"
_LOOK_SECONDS = 0.25
_MOST_WATCHES = 2048
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.UNAVAILABLE,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def message(name: str) -> Any:
    """Return the class of a message in protocol.proto."""
    return _CLASSES[f"inference.{name}"]


def _parsed(name: str, data: bytes) -> Any:
    """Parse a client's message. Left to gRPC, a bad one would be called the server's fault."""
    try:
        return message(name).FromString(data)
    except DecodeError:
        raise InvalidValueError(f"the message is not a {name.replace('Head', 'Request')}") from None


class Health:
    def __init__(self, service: Service) -> None:
        self._service, self._watches = service, 0
        # Its own, so that no caller without a token can delay calls for scores.
        self._arrivals = MessageGate(2, patience=0.25)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)

    async def _check(self, _: Any, context: Any) -> Any:
        try:
            name = await self._name(context)
            if (status := self._status(name)) == _SERVICE_UNKNOWN:
                raise RefusedError(404, f"there is no service {shown(name)}; try '' or 'liveness'")
            return _answer(status)
        except Exception as error:
            refusal = refusal_for(error)
        await abort(context, refusal)

    async def _watch(self, _: Any, context: Any) -> None:
        """Sends the status and each change of it, until the server stops."""
        self._watches += 1
        try:
            if self._watches > _MOST_WATCHES:
                raise RefusedError(503, "too many calls are watching; use Check")
            name, told = await self._name(context), None
            while True:
                stopping = bool(self._service.stopping)
                if told != (told := self._status(name)):
                    await context.write(_answer(told))
                if stopping:
                    return
                await asyncio.sleep(_LOOK_SECONDS)
        except grpc.aio.BaseError:  # The client has left.
            return
        except Exception as error:
            refusal = refusal_for(error)
        finally:
            self._watches -= 1
        await abort(context, refusal)

    async def _name(self, context: Any) -> str:
        return str(_parsed("HealthCheckRequest", await self._arrivals.read(context)).service)[:100]

    def _status(self, name: str) -> int:
        if name in _READINESS:
            return _SERVING if self._service.ready else _NOT_SERVING
        return _SERVING if name == _LIVENESS else _SERVICE_UNKNOWN


def _answer(status: int) -> Any:
    return message("HealthCheckResponse")(status=status).SerializeToString()


def handler(service: Service) -> grpc.GenericRpcHandler:
    """Makes the inference service. Requests are streams, so that they can be refused unread."""
    api = _GrpcApi(service)
    methods: dict[str, Callable[[Any, Any], Awaitable[Any]]] = {
        "ServerLive": api.live,
        "ServerReady": api.ready,
        "ServerMetadata": partial(api.describe, "ServerMetadata", _server),
        "ModelReady": partial(api.describe, "ModelReady", _model_ready),
        "ModelMetadata": partial(api.describe, "ModelMetadata", _model),
        "ModelInfer": api.infer,
    }
    handlers: dict[str, Any] = {
        name: grpc.stream_unary_rpc_method_handler(method) for name, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


async def abort(context: Any, refusal: Refusal) -> None:
    with suppress(grpc.aio.InternalError):  # gRPC has ended the call, as for too large a message.
        await context.abort(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL), refusal.message)


class _GrpcApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        options = service.options
        places = service.budget.for_arrivals // options.grpc_processes // options.max_body_bytes
        self._arrivals = MessageGate(places - 2, patience=1)  # The health check has two.

    async def live(self, _: Any, context: Any) -> Any:
        return message("ServerLiveResponse")(live=True).SerializeToString()

    async def ready(self, _: Any, context: Any) -> Any:
        return message("ServerReadyResponse")(ready=self._service.ready).SerializeToString()

    async def describe(
        self, name: str, method: Callable[[Service, Any], dict[str, Any]], _: Any, context: Any
    ) -> Any:
        try:
            fields = method(self._service, _parsed(f"{name}Request", await self._read(context)))
            return message(f"{name}Response")(**fields).SerializeToString()
        except Exception as error:
            refusal = refusal_for(error)
        await abort(context, refusal)

    async def infer(self, _: Any, context: Any) -> Any:
        call, claim = _InferCall(self._service), MemoryClaim(self._service.budget)
        context.add_done_callback(lambda _: claim.resize(0))  # Once the answer has been sent.
        try:
            return await call.answer(await self._read(context), claim)
        except Exception as error:
            refusal = self._service.failure(call.model, "grpc", error)
        await abort(context, refusal)

    def _read(self, context: Any) -> Awaitable[bytes]:
        if self._service.options.token:
            header = dict(context.invocation_metadata()).get("authorization", "")
            self._service.authorize(header.encode(errors="replace"))
        return self._arrivals.read(context)


class _InferCall:
    def __init__(self, service: Service) -> None:
        self._service, self.model, self._raw = service, "", False

    async def answer(self, data: bytes, claim: MemoryClaim) -> Any:
        since, head = time.perf_counter(), _parsed("ModelInferHead", data)
        self.model, version, id = head.model_name, head.model_version, head.id
        del head  # It has a copy of all the rest.
        claim.resize(len(data))
        parse, cost = partial(self._parse, data), message_cost(data)
        scores = await self._service.score(self.model, version, parse, cost, "grpc", since)
        fields = {"model_name": self.model, "model_version": str(scores.version), "id": id}
        fields |= _outputs(scores, self._raw)
        answer = message("ModelInferResponse")(**fields).SerializeToString()
        claim.resize(len(answer))
        return answer

    def _parse(self, data: bytes, version: Version) -> Query:
        request = _parsed("ModelInferRequest", data)
        self._raw = bool(request.raw_input_contents)
        return _query(request, self._service.options.max_rows, version)


def _server(service: Service, request: Any) -> dict[str, Any]:
    return SERVER


def _model(service: Service, request: Any) -> dict[str, Any]:
    return describe(request.name, service.serving(request.name, request.version))


def _model_ready(service: Service, request: Any) -> dict[str, Any]:
    try:
        service.check_ready(request.name, request.version)
    except RefusedError:
        return {"ready": False}
    return {"ready": True}


def _query(request: Any, max_rows: int, version: Version) -> Query:
    raws, inputs = request.raw_input_contents, request.inputs
    if raws and len(raws) != len(inputs):
        raise InvalidValueError(
            f"there are {len(inputs)} inputs, but {len(raws)} raw_input_contents"
        )
    columns: dict[str, Any] = {}
    for number, tensor in enumerate(inputs):
        if (name := tensor.name) in columns:
            raise InvalidValueError(f"the input {shown(name)} is given twice")
        read, contents = (cells_of, raws[number]) if raws else (typed_cells_of, tensor.contents)
        columns[name] = read(name, tensor.datatype, tensor.shape[:], contents, max_rows)
    outputs = [output.name for output in request.outputs] or list(version.layout.outputs)
    return Query(columns, columns, outputs)


def _outputs(scores: Scores, raw: bool) -> dict[str, Any]:
    """Returns the answer's output fields, raw or typed as the inputs were."""
    arrays = scores.outputs
    outputs: list[dict[str, Any]] = [
        {"name": n, "datatype": "FP32", "shape": array.shape} for n, array in arrays.items()
    ]
    if raw:
        return {"outputs": outputs, "raw_output_contents": [a.tobytes() for a in arrays.values()]}
    for output, array in zip(outputs, arrays.values(), strict=True):
        output["contents"] = _typed_floats(array.tobytes())
    return {"outputs": outputs}


def _typed_floats(raw: bytes) -> Any:
    """Makes `fp32_contents` from its wire form: a tag, a length, and the raw floats."""
    length = [len(raw) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)]
    return message("Tensor").Contents.FromString(bytes([_FP32_TAG, *length]) + raw)
