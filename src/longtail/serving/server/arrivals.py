"""Lets gRPC messages in a few at a time, since gRPC tells one's size only once it holds it all."""

import asyncio
import math
from collections import deque
from typing import Any

from longtail.errors import InvalidValueError
from longtail.serving.refusals import RefusedError
from longtail.serving.server import limits

_WAIT_SECONDS = 2
_MOST_WAITING = 128


class MessageGate:
    """Reads up to `places` messages at once. Flow control holds the others back at their clients.

    The newest call goes first, so that a crowd of stalled ones delays it only once.

    Args:
        patience: The seconds that a message may take to arrive while other calls wait.
    """

    def __init__(self, places: int, patience: float) -> None:
        self._free, self._patience = places, patience
        self._reading: set[asyncio.Timeout] = set()
        self._waiting: deque[asyncio.Future[bool]] = deque()
        self._loop = asyncio.get_running_loop()
        self._sweep()

    async def read(self, context: Any) -> bytes:
        """Returns the call's one message."""
        if self._free:
            self._free -= 1
        else:
            await self._wait()
        timeout = asyncio.timeout(self._patience if self._waiting else None)
        try:
            async with timeout:
                self._reading.add(timeout)
                data = await context.read()
        except TimeoutError:
            raise RefusedError(408, "the message took too long to arrive") from None
        finally:
            self._reading.discard(timeout)
            self._pass_slot()
        if not isinstance(data, bytes):
            raise InvalidValueError("the call has no message")
        return data

    def _sweep(self) -> None:
        """Gives slow reads their deadline, since a timer for every call would slow them all."""
        self._loop.call_later(1, self._sweep)
        self._shorten_deadlines(limits.BODY_SECONDS)

    def _shorten_deadlines(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        for timeout in self._reading:
            if not timeout.expired() and (timeout.when() or math.inf) > deadline:
                timeout.reschedule(deadline)

    async def _wait(self) -> None:
        self._shorten_deadlines(self._patience)
        if len(self._waiting) == _MOST_WAITING:
            self._reject(self._waiting[0])
        self._waiting.append(turn := self._loop.create_future())
        timer = self._loop.call_later(_WAIT_SECONDS, self._reject, turn)
        try:
            admitted = await asyncio.shield(turn)
        except asyncio.CancelledError:
            self._reject(turn)
            if turn.result():
                self._pass_slot()
            raise
        finally:
            timer.cancel()
        if not admitted:
            raise RefusedError(503, "too many messages are arriving at once; try again shortly")

    def _reject(self, turn: "asyncio.Future[bool]") -> None:
        if not turn.done():
            self._waiting.remove(turn)
            turn.set_result(False)

    def _pass_slot(self) -> None:
        if self._waiting:
            self._waiting.pop().set_result(True)
        else:
            self._free += 1
