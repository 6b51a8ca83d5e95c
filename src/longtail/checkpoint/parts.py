"""A table's sections as Arrow IPC files of bounded size, with the disk kept busy meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import pyarrow as pa

from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError, File, Manifest, SavedTable
from longtail.table import columns
from longtail.table.columns import SECTIONS, Columns, Section
from longtail.table.header import header_of
from longtail.table.snapshot import Staged
from longtail.table.table import Table

PART_BYTES = 16 << 20
_IN_FLIGHT = 4

_T = TypeVar("_T")


class Part(NamedTuple):
    version: int
    section: Section
    file: File
    delta: bool


def write_tables(
    directory: Directory, version: int, tables: Mapping[str, Table], consumers: Mapping[str, int]
) -> dict[str, SavedTable]:
    """Writes a delta of each table that has a consumer, and the others whole."""

    def write(name: str, section: Section, file: str, data: pa.Buffer) -> tuple[str, str, File]:
        return name, section, directory.write(version, file, data)

    def jobs() -> Iterator[Callable[[], tuple[str, str, File]]]:
        # Files are named by number, since a table's name may be any text.
        for number, (name, table) in enumerate(tables.items()):
            for section in SECTIONS:
                parts = columns.scan(table, section, PART_BYTES, consumers.get(name, 0))
                for index, part in enumerate(parts):
                    file = f"table{number}-{section}{index}.arrow"
                    yield partial(write, name, section, file, _encode(part))

    saved = {
        name: SavedTable(header=header_of(table), delta=name in consumers)
        for name, table in tables.items()
    }
    for name, section, file in overlapped(jobs()):
        getattr(saved[name], section).append(file)
    return saved


def parts_of(chain: Sequence[Manifest], name: str) -> list[Part]:
    """What rebuilds a table, in order. `chain` is a version and its ancestors, newest first."""
    parts: list[Part] = []
    for manifest in chain:
        if (saved := manifest.tables.get(name)) is None:
            break
        parts[:0] = [
            Part(manifest.version, s, file, saved.delta)
            for s in SECTIONS
            for file in getattr(saved, s)
        ]
        if not saved.delta:
            return parts
    raise BadVersionError(f"version {chain[0].version} has a delta of {name!r} with no base")


def verify(directory: Directory, parts: Iterable[Part]) -> None:
    """Raises unless every part is whole."""
    deque(overlapped(partial(directory.read, part.version, part.file) for part in parts), 0)


def read_table(directory: Directory, parts: Sequence[Part], staged: Staged) -> None:
    staged.reserve()
    decoded = overlapped(partial(_decode, directory, part) for part in parts)
    for part, arrays in zip(parts, decoded, strict=True):
        staged.add(part.section, arrays, delta=part.delta)
    staged.check_complete()


def overlapped(jobs: Iterable[Callable[[], _T]]) -> Iterator[_T]:
    """Runs the jobs a few ahead of the caller, and gives their results in order."""
    with ThreadPoolExecutor(_IN_FLIGHT, "longtail-checkpoint") as pool:
        running: deque[Future[_T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) == _IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _encode(part: Columns) -> pa.Buffer:
    rows = columns.to_arrow(part)
    # Sized beforehand, since a growing stream would copy itself again and again.
    buffer = pa.allocate_buffer(rows.nbytes + (16 << 10))
    sink = pa.FixedSizeBufferWriter(buffer)
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows)
    return buffer[: sink.tell()]


def _decode(directory: Directory, part: Part) -> Columns:
    data = directory.read(part.version, part.file)
    try:
        batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
        batch.validate(full=True)
        return columns.from_arrow(batch)
    except (pa.ArrowException, OSError, ValueError) as error:
        where = directory.where(part.version, part.file.name)
        raise BadVersionError(f"{where} is damaged: {error}") from None
