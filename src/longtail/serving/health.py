"""`grpc.health.v1`, which Kubernetes' gRPC probes and load balancers ask. It needs no token."""

import asyncio
from typing import Any

import grpc

from longtail.serving.arrivals import Arrivals
from longtail.serving.messages import SERVICE, message, parsed
from longtail.serving.refusals import RefusedError, refusal_for, shown
from longtail.serving.rpc import abort
from longtail.serving.service import Service

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_READINESS, _LIVENESS = ("", "readiness", SERVICE), "liveness"
_LOOK_SECONDS = 0.25
_MOST_WATCHES = 2048


class Health:
    def __init__(self, service: Service) -> None:
        self._service, self._watches = service, 0
        # Its own, so that no caller without a token can delay calls for scores.
        self._arrivals = Arrivals(2, patience=0.25)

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
                stopping = self._service.stopping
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
        return str(parsed("HealthCheckRequest", await self._arrivals.read(context)).service)[:100]

    def _status(self, name: str) -> int:
        if name in _READINESS:
            return _SERVING if self._service.ready else _NOT_SERVING
        return _SERVING if name == _LIVENESS else _SERVICE_UNKNOWN


def _answer(status: int) -> Any:
    return message("HealthCheckResponse")(status=status).SerializeToString()
