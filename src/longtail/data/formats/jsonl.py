"""JSON Lines, or one JSON array of objects. Numbers stay as written, so huge ids survive."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from longtail._core import features as core
from longtail.data.chunk import Chunk
from longtail.data.formats.decode import TextStream
from longtail.data.formats.lines import Block, LineReader, as_chunk
from longtail.data.formats.options import Reading
from longtail.data.formats.reader import Columns, Part, folded, picked
from longtail.errors import InvalidValueError

_START = re.compile(rb'(?:\s|//[^\n]*\n)*(?P<array>\[\s*)?(?:\{\s*["}]|(?(array)\]|(?!)))')
_FIRST_BLOCKS = 8
_MOST_PARENTS = 100  # Each takes a pass over a block, and a map may have thousands.
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


def is_json(head: bytes) -> bool:
    return bool(_START.match(head))


def parse_messages(
    messages: Sequence[bytes], columns: Columns, locate: Callable[[int], str]
) -> Chunk:
    """A row for each JSON object. `locate` words a message.

    As in a file, a key may differ from its column's name in case and spacing.
    """
    splitter = core.Json(True)
    # JSON allows a line break only where it allows a space.
    lines = b"\n".join(message.translate(_ONE_LINE) for message in messages)
    block = np.frombuffer(lines, np.uint8)
    keys = _keys(splitter, block)
    names = dict.fromkeys(picked(columns, list(keys)) or [""])
    others = {folded(key): key for key in reversed(keys) if key not in names}
    own = [name if name in keys else others.pop(folded(name), name) for name in names]
    chunk = as_chunk(splitter.split(block, own, False), list(names), locate, len(names), ".")
    return dataclasses.replace(chunk, offered=list(keys))


def _keys(splitter: core.Json, block: Block) -> dict[str, None]:
    return dict.fromkeys(key.decode(errors="replace") for key in splitter.keys(block))


class JsonFile(LineReader):
    """Each object is a row, in which a key that is left out is a missing value."""

    _splitter: core.Json
    omits_missing = True
    lists_keys = False  # Whether each chunk tells which keys its rows have.

    def __init__(self, stream: TextStream, head: bytes, start: int, reading: Reading) -> None:
        super().__init__(stream)
        self._start, self.decimal = start, reading.mark or "."
        lines = [line.rstrip(b" \t,") for line in head.splitlines()[:100] if line.strip()]
        whole = sum(line.startswith(b"{") and line.endswith(b"}") for line in lines)
        found = _START.match(head)
        self._splitter = core.Json(2 * whole >= len(lines) and not (found and found["array"]))
        self._find_columns(_FIRST_BLOCKS)
        if not self.columns:
            self._chunk(np.frombuffer(head, np.uint8), [""], 1).malformed.refuse()
            raise InvalidValueError(f"{self.name} is empty; it needs a JSON object for each row")

    def _split(self, block: Block, own: list[str]) -> tuple[Any, ...]:
        return self._splitter.split(block, own, self.decimal == ",")

    def find_all_columns(self, part: Part | None = None) -> None:
        """Look for keys beyond the first blocks: in all the others, or in a part of each."""
        if not self._saw_all:
            self._find_columns(None, part)

    def _chunk(self, block: Block, own: list[str], first_line: int) -> Chunk:
        offered = list(_keys(self._splitter, block)) if self.lists_keys else ()
        return dataclasses.replace(super()._chunk(block, own, first_line), offered=offered)

    def _find_columns(self, most_blocks: int | None, part: Part | None = None) -> None:
        keys: dict[bytes, None] = {}
        self._saw_all = part is None
        with self.stream.open() as (stream, _):
            for count, (block, _line) in enumerate(self._blocks_of(stream)):
                if count == most_blocks:
                    self._saw_all = False
                    break
                if part and count >= _FIRST_BLOCKS:
                    block = self._within(block, part(len(block)))[0]
                keys |= dict.fromkeys(self._splitter.keys(block))
        self.columns = names = []
        for key in keys:
            with contextlib.suppress(UnicodeDecodeError):
                names.append(key.decode())
        # A null in place of an object is no column of its own.
        parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
        doubtful = [name for name in names if name in parents][:_MOST_PARENTS]
        empty = {name for name in doubtful if not self._has_values(name)}
        self.columns = [name for name in names if name not in empty]

    def _has_values(self, name: str) -> bool:
        with contextlib.closing(self._jobs([name])) as jobs:
            chunk = next(jobs)()
        cells: list[str] = chunk.cells.column(0).to_pylist()
        return len(cells) - cells.count("") > len(chunk.lists.get(name, ()))
