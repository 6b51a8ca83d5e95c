"""TorchDynamo's settings for the length of a compiled call, from any number of threads."""

import threading
from contextlib import ContextDecorator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from longtail.torch_internals import dynamo

_SETTINGS = {"capture_dynamic_output_shape_ops": True, "specialize_float": True}
_config = dynamo().config


class _Configured(ContextDecorator):
    """Changes the settings as the first call comes in, and restores them as the last leaves.

    torch 2.13 keeps them for each thread. 2.10 keeps them for the process, and its own `patch`
    cannot be entered twice.
    """

    def __init__(self) -> None:
        by_thread = isinstance(_config._config["specialize_float"].user_override, ContextVar)
        self._scope: Any = threading.local() if by_thread else SimpleNamespace()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        scope = self._scope
        with self._lock:
            scope.calls = getattr(scope, "calls", 0) + 1
            if scope.calls == 1:
                scope.before = _exchange(_SETTINGS)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._scope.calls -= 1
            if not self._scope.calls:
                _exchange(self._scope.before)


def _exchange(settings: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(_config, name) for name in settings}
    for name, value in settings.items():
        setattr(_config, name, value)
    return before


configured = _Configured()
