"""One budget of bytes for all requests in flight, and estimates of what a body will take."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import length_hint
from typing import Any, Self

import numpy as np

from longtail._core.features import Cells
from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.serving.feeding import Columns
from longtail.serving.refusals import RefusedError
from longtail.serving.server.team import Team

_SMALL = 256 << 10  # Up to this, a body is not counted: each worker parses only one at a time.
_LONGEST_CELL = 500_000
_RETRY_SECONDS = 0.002

_LEAST = 14  # For each byte of any body.
_MARKS = {",": 80, '"': 32, ":": 24, "[": 96, "{": 200}  # For JSON's values and containers.
_PACKED = 64  # For each byte of a gRPC message that is not raw.
_RAW_FIELDS: dict[int, Any] = {7: {}, 5: {5: {6: {}, 7: {}}}}  # Raw contents, and typed floats.
_MOST_FIELDS = 1024  # That are looked at in a message. A tensor has a few.
_SPARE = 64  # A claim leaves room for this many like it, so small ones fit when large ones do not.


def json_cost(body: bytes, end: int | None = None) -> int:
    """Estimates the memory to parse a JSON body, in which binary tensors follow from `end` on."""
    if len(body) <= _SMALL:
        return 0
    text = np.frombuffer(body, np.uint8)[:end]
    marks = sum(cost * int(np.count_nonzero(text == ord(mark))) for mark, cost in _MARKS.items())
    return max(marks + _LEAST * (len(body) - len(text)), _LEAST * len(body))


def message_cost(data: bytes) -> int:
    """Estimates the memory to parse a `ModelInferRequest`."""
    if len(data) <= _SMALL:
        return 0
    raw = _raw_bytes(memoryview(data), _RAW_FIELDS, _MOST_FIELDS)
    return _LEAST * raw + _PACKED * (len(data) - raw)


def check_cells(spec: FeatureSpec, columns: Columns) -> None:
    """Refuses a list so long that splitting it would take far more than any estimate allows for."""
    listed = (name for name, one in spec.features.items() if getattr(one, "separator", None))
    for column in {column for name in listed for column in spec.columns_of(name)}:
        if (longest := _longest(columns.get(column, ()))) > _LONGEST_CELL:
            raise InvalidValueError(
                f"the column {column!r} has a cell of {longest:,} items or characters, but one may "
                f"have {_LONGEST_CELL:,}; send a shorter list"
            )


def _longest(cells: Any) -> int:
    if isinstance(cells, Cells):
        return cells.longest()
    cells = cells[:1] if isinstance(cells, np.ndarray) else cells  # Its rows are all as long.
    return max(map(length_hint, cells), default=0)


def _raw_bytes(rest: memoryview, wanted: dict[int, Any], fields: int = 6) -> int:
    """Adds up the sizes of the `wanted` fields, among a protobuf message's first `fields`."""
    total = 0
    while rest and (fields := fields - 1) >= 0:
        tag, rest = _varint(rest)
        size, rest = _varint(rest)
        if tag & 7 == 2:  # A length, and that many bytes.
            value, rest = rest[:size], rest[size:]
            if (inner := wanted.get(tag >> 3)) is not None:
                total += _raw_bytes(value, inner) if inner else len(value)
        elif tag & 7:  # Not a number either, so nothing that this protocol has.
            break
    return total


def _varint(data: memoryview) -> tuple[int, memoryview]:
    number = 0
    for place, byte in enumerate(data[:10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, data[place + 1 :]
    return 0, data[:0]


class RequestBudget:
    """Of all the processes. Each has an event loop, on which alone it uses this."""

    def __init__(self, size: int, team: Team) -> None:
        self.for_bodies = self.for_arrivals = size // 4
        self._for_parsing = size // 2
        self.bodies, self._parsing = team.bodies, team.parsing
        self._line, self._turn = asyncio.Lock(), asyncio.Lock()

    @property
    def held(self) -> int:
        return int(self.bodies)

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
            while not self._parsing.add_within(cost, self._for_parsing):
                await asyncio.sleep(_RETRY_SECONDS)
        try:
            yield
        finally:
            self._parsing.add(-cost)


class MemoryClaim:
    """The bytes that one request holds for its body or its answer. Leaving the block frees them."""

    def __init__(self, budget: RequestBudget) -> None:
        self._budget, self._size = budget, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        """Holds `size` bytes in all, or raises if there is no room for them."""
        budget, more = self._budget, size - self._size
        if more <= 0:
            budget.bodies.add(more)
        elif size > (room := budget.for_bodies - min(_SPARE * size, budget.for_bodies // 4)):
            raise _too_large(size, room)
        elif not budget.bodies.add_within(more, room):
            raise RefusedError(
                503, "the server holds all that --max-inflight-bytes allows; try again shortly"
            )
        self._size = size


def _too_large(size: int, most: int) -> RefusedError:
    return RefusedError(
        413,
        f"the request may take {size:,} bytes of memory, but one may have {most:,}; send fewer "
        "values at a time, or raise --max-inflight-bytes",
    )
