"""How much memory a body may take once it is parsed, told without parsing it.

The figures are the most that any shape of body was measured to take, with a margin.
"""

from typing import Any

import numpy as np

SMALL = 256 << 10
"""A body up to this size is not counted, since each worker parses only one at a time."""

_TEXT = 4  # For each byte of JSON.
_MARKS = {",": 72, ":": 48, "[": 96, "{": 200}  # And for each value, key, list and object.
_RAW = 14  # For each byte of a binary tensor.
_PACKED = 64  # For any other byte of a gRPC message.
_RAW_FIELDS = {7: {}, 5: {5: {6: {}, 7: {}}}}  # Raw contents, and inputs' typed floats.
_MOST_FIELDS = 1024  # That are looked at in a message. A tensor has a few.


def json_cost(body: bytes, end: int | None = None) -> int:
    """Estimates for JSON, which binary tensors follow from `end` on."""
    if len(body) <= SMALL:
        return 0
    text = np.frombuffer(body, np.uint8)[:end]
    marks = sum(cost * int(np.count_nonzero(text == ord(mark))) for mark, cost in _MARKS.items())
    return marks + _TEXT * len(text) + _RAW * (len(body) - len(text))


def message_cost(data: bytes) -> int:
    """Estimates for a `ModelInferRequest`."""
    if len(data) <= SMALL:
        return 0
    raw = _raw_bytes(memoryview(data), _RAW_FIELDS, _MOST_FIELDS)
    return _RAW * raw + _PACKED * (len(data) - raw)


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
