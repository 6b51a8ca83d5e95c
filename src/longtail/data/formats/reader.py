"""What all inputs have in common: columns that are found by name, and rows in chunks."""

import abc
import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from longtail.data.chunk import Chunk, DecimalMark
from longtail.data.kinds import Feature
from longtail.errors import InvalidValueError
from longtail.wording import closest, joined, listed

Job: TypeAlias = Callable[[], Chunk]
"""The part of making a chunk that any thread may do, in any order."""
Columns: TypeAlias = Sequence[str] | Callable[[Sequence[str]], list[str]] | None
"""Their names, a function that picks them from those on offer, or None for all."""
TYPED_NAME = re.compile(r"(.+):((?:token|float)(?:_seq)?)", re.IGNORECASE)
"""A column's name and type, as RecBole writes them."""


class Part(NamedTuple):
    """Chooses one of `parts` equal parts of so many rows or bytes, a new one at each call."""

    parts: int
    rng: np.random.Generator

    def __call__(self, size: int) -> slice:
        chosen = int(self.rng.integers(self.parts))
        return slice(size * chosen // self.parts, size * (chosen + 1) // self.parts)

    def spawn(self) -> "Part":
        """Makes another, whose calls do not change what this one chooses."""
        return Part(self.parts, self.rng.spawn(1)[0])


class Declared(NamedTuple):
    """The feature that a file says a column is, and in a few words how it says so."""

    feature: Feature
    reason: str


def merged_kinds(inputs: Iterable[Mapping[str, Declared]]) -> dict[str, Declared]:
    """Merge what several inputs declare. A list wins, since it takes single ids too."""
    pairs = (pair for each in inputs for pair in each.items())
    return dict(sorted(pairs, key=lambda pair: pair[1].feature.kind == "id_list"))


def picked(columns: Columns, offered: Sequence[str]) -> Sequence[str]:
    return offered if columns is None else columns(offered) if callable(columns) else columns


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """Equal for `user_id`, `User ID`, `userId` and `user_id:token`."""
    typed = TYPED_NAME.fullmatch(name)
    letters = unicodedata.normalize("NFKC", typed[1] if typed else name).casefold()
    return "".join(c for c in letters if not c.isspace() and c not in "_-#\ufeff\u200b") or name


def enclosing(name: str, among: Collection[str]) -> str | None:
    """The column itself, or an object that it is a field of, if that is among the folded names."""
    paths = itertools.accumulate(name.split("."), "{}.{}".format)
    return next((path for path in paths if folded(path) in among), None)


class Reader(abc.ABC):
    """One file or table.

    Attributes:
        name: for messages.
        columns: as the input spells them.
        constants: more columns, each with one value for all rows.
        decimal: the decimal mark of numbers that are written as text, where it is known.
        declared: the kinds of the columns, where the format tells them.
        omits_missing: whether a column that no row has is only a missing value, as in JSON.
        found: the settings of `Reading` with which later files are read as this one is.
    """

    name: str
    columns: list[str]
    constants: Mapping[str, str] = {}
    decimal: DecimalMark | None = None
    declared: Mapping[str, Declared] = {}
    omits_missing = False
    found: Mapping[str, object] = {}

    @abc.abstractmethod
    def estimate_rows(self) -> int:
        """The same input always gives the same number."""

    @abc.abstractmethod
    def _jobs(self, own: list[str]) -> Generator[Job]:
        """For distinct columns, spelt as in `columns`."""

    def _partial_jobs(self, own: list[str], part: Part) -> Generator[Job]:
        """As `_jobs`, for a part of each chunk. The rows need not know their places."""
        for job in self._jobs(own):
            chunk = job()
            yield functools.partial(Chunk, chunk.cells[part(len(chunk))], decimal=chunk.decimal)

    def pieces(self) -> Iterator[tuple["Reader", float]]:
        """Splits it into parts that can be read alone, each with its share of the rows."""
        yield self, 1

    def find_all_columns(self, part: Part | None = None) -> None:  # noqa: B027
        """Look harder, where `columns` comes from the first rows alone."""

    def _hint(self) -> str | None:
        """A likelier reason for a missing column than a mistyped name."""
        return None

    def spellings(self, name: str) -> list[str]:
        """The columns that `name` may mean. Case and spacing count only where they must."""
        known = [*self.columns, *(each for each in self.constants if each not in self.columns)]
        return [n for n in known if n == name] or [n for n in known if folded(n) == folded(name)]

    def resolve(self, columns: Sequence[str]) -> dict[str, str]:
        """The input's own spelling of each column, or an error unless it has exactly one."""
        counts = collections.Counter(self.columns)
        own = {name: [name] if counts[name] == 1 else self.spellings(name) for name in columns}
        if not all(own.values()):
            self.find_all_columns()
            own = {name: self.spellings(name) for name in columns}
        for name, found in own.items():
            if len(found) > 1:
                raise InvalidValueError(
                    f"{self.name} has {len(found)} columns named {name!r}; rename them"
                )
            # A column that is asked for by its own name does not stand in for another too.
            if not found or (found[0] != name and found[0] in own):
                others = [each for each in self.columns if each not in own]
                close = joined(name, self.columns) or closest(name, others)
                hint = self._hint() or close or f"it has {listed(self.columns)}"
                raise InvalidValueError(f"{self.name} has no column {name!r}; {hint}")
        return {name: found[0] for name, found in own.items()}

    def jobs(self, columns: Sequence[str], part: Part | None = None) -> Generator[Job]:
        """Does the reading that must be done in order, and leaves the rest to the jobs."""
        own = self.resolve(columns)
        stored = self._stored(own)
        for job in self._partial_jobs(stored, part) if part else self._jobs(stored):
            yield functools.partial(self._finish, job, own)

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Stream the named columns."""
        return (job() for job in self.jobs(columns))

    def _stored(self, own: Mapping[str, str]) -> list[str]:
        known = set(self.columns)
        stored = [n for n in dict.fromkeys(own.values()) if n in known or n not in self.constants]
        # Even with none wanted, some column must tell how many rows there are.
        return stored or self.columns[:1]

    def _finish(self, job: Job, own: Mapping[str, str]) -> Chunk:
        chunk = job()
        if chunk.cells.schema.names == list(own):
            return chunk
        stored = dict(zip(chunk.cells.schema.names, chunk.cells.columns, strict=True))
        arrays = [
            stored[name] if name in stored else pa.repeat(self.constants[name], len(chunk))
            for name in own.values()
        ]
        lists = {name: chunk.lists[own[name]] for name in own if own[name] in chunk.lists}
        return dataclasses.replace(chunk, cells=pa.record_batch(arrays, list(own)), lists=lists)
