"""One budget of bytes for all the requests in flight, on both protocols.

A quarter is for bodies and answers, a half for what large bodies are parsed into, and a quarter for
gRPC messages as they arrive. Only the event loop's thread may use it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from longtail.serving.refusals import RefusedError

_SPARE = 64  # A claim leaves room for this many like it, so small ones fit when large ones do not.


class Budget:
    def __init__(self, size: int) -> None:
        self.for_bodies = self.for_arrivals = size // 4
        self._for_parsing = size // 2
        self.held = self._parsing = 0
        self._line, self._parsed = asyncio.Lock(), asyncio.Event()
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        """Lets the loop do all else that it has. Of many callers, one goes on in each round."""
        async with self._turn:
            await asyncio.sleep(0)

    @asynccontextmanager
    async def parsing(self, cost: int) -> AsyncIterator[None]:
        """Waits its turn until `cost` bytes are free, and holds them within the block."""
        if cost > self._for_parsing:
            raise _too_large(cost, self._for_parsing)
        async with self._line:
            while self._parsing + cost > self._for_parsing:
                self._parsed.clear()
                await self._parsed.wait()
        self._parsing += cost
        try:
            yield
        finally:
            self._parsing -= cost
            self._parsed.set()


class Claim:
    """The bytes that one request holds for its body or its answer. Leaving the block frees them."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._size = budget, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        """Holds `size` bytes in all, or raises if there is no room for them."""
        budget = self._budget
        held = budget.held + size - self._size
        if size > self._size:
            room = budget.for_bodies - min(_SPARE * size, budget.for_bodies // 4)
            if size > room:
                raise _too_large(size, room)
            if held > room:
                raise RefusedError(
                    503, "the server holds all that --max-inflight-bytes allows; try again shortly"
                )
        budget.held, self._size = held, size


def _too_large(size: int, most: int) -> RefusedError:
    return RefusedError(
        413,
        f"the request may take {size:,} bytes of memory, but one may have {most:,}; send fewer "
        "values at a time, or raise --max-inflight-bytes",
    )
