"""Objects in other processes, and waiting for them with a limit."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from longtail.errors import StateError


class LostError(StateError):
    """An actor has died or stopped answering. The message names it."""


class ServerLostError(LostError):
    """A server has died or stopped answering, and part of the model went with it."""


class Actor(Protocol):
    """An object in another process. It runs one call at a time, and each caller's in order."""

    @property
    def name(self) -> str:
        """Its name for messages, such as "server 0"."""

    def call(self, method: str, *arguments: Any, repeatable: bool = False) -> Future[Any]:
        """Starts a call. A `repeatable` one is sent again if the connection breaks.

        The future raises what the method raised, or `LostError`.
        """

    def stop(self) -> None:
        """Ends its process, whatever that is doing."""


class Cluster(Protocol):
    def spawn(self, name: str, kind: type, *arguments: Any) -> Actor:
        """Starts to make `kind(*arguments)` in a process of its own."""


def answers(servers: Sequence[Actor], calls: Sequence[Future[Any]], timeout: float) -> list[Any]:
    """Collects one call's result from each server. If any raises, it first waits for the rest."""
    deadline, results, errors = time.monotonic() + timeout, [], []
    for server, call in zip(servers, calls, strict=True):
        try:
            error = call.exception(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            error = LostError(silence(server, timeout))
        if isinstance(error, LostError):
            raise ServerLostError(str(error)) from None
        errors.append(error) if error else results.append(call.result())
    if errors:
        raise errors[0]
    return results


def silence(actor: Actor, timeout: float) -> str:
    return f"{actor.name} has not answered for {timeout:g} s"
