"""A table's sections as Arrow IPC files of bounded size, with the disk kept busy meanwhile."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

import pyarrow as pa

from longtail._core.features import borrow
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError, Manifest, SavedTable, TableFile
from longtail.files import uncache
from longtail.table import columns
from longtail.table.columns import SECTIONS, Columns, Section
from longtail.table.shard import WHOLE, Shard
from longtail.table.snapshot import StagedContents, header_of, joined
from longtail.table.state import TableState

PART_BYTES = 15 << 20  # With its header, a part fits a buffer of 16 MiB.
_IN_FLIGHT = 4

_T = TypeVar("_T")
_Written = tuple[str, Section, TableFile]


class Part(NamedTuple):
    version: int
    section: Section
    file: TableFile
    delta: bool


def write_tables(
    directory: Directory,
    version: int,
    tables: Mapping[str, TableState],
    consumers: Mapping[str, int],
) -> dict[str, SavedTable]:
    """Writes a delta of each table that has a consumer, and the others whole.

    Every shard of a table may do so at once, into one version: see `merged`.
    """

    def write(name: str, section: Section, file: str, data: pa.Buffer) -> _Written:
        written, own = directory.write(version, file, data), tables[name].shard.buckets
        uncache(directory.where(version, file))  # Few are ever read, and they would evict the data.
        return name, section, TableFile(**dict(written), buckets=(own.start, own.stop))

    def jobs() -> Iterator[Callable[[], _Written]]:
        # Files are named by number, since a table's name may be any text.
        for number, (name, table) in enumerate(tables.items()):
            for section in SECTIONS:
                parts = columns.scan(table, section, PART_BYTES, consumers.get(name, 0))
                indexes = itertools.count(table.shard.index, table.shard.count)
                for index, part in zip(indexes, parts, strict=False):
                    file = f"table{number}-{section}{index}.arrow"
                    yield partial(write, name, section, file, _encode(part))

    saved = {
        name: SavedTable(header=header_of(table), delta=name in consumers)
        for name, table in tables.items()
    }
    with closing(overlapped(jobs())) as written:
        for name, section, file in written:
            getattr(saved[name], section).append(file)
    return saved


def merged(shards: Sequence[Mapping[str, SavedTable]]) -> dict[str, SavedTable]:
    """Adds to each of the first shard's tables what the other shards wrote of it."""
    whole = {}
    for name, first in shards[0].items():
        pieces = [shard[name] for shard in shards if name in shard]
        files = {str(s): [file for one in pieces for file in getattr(one, s)] for s in SECTIONS}
        header = joined([one.header for one in pieces])
        whole[name] = first.model_copy(update={"header": header, **files})
    return whole


def parts_of(chain: Sequence[Manifest], name: str, shard: Shard = WHOLE) -> list[Part]:
    """Lists the parts that rebuild a shard, in order. `chain` has the newest version first."""
    own = shard.buckets
    parts: list[Part] = []
    for manifest in chain:
        if (saved := manifest.tables.get(name)) is None:
            break
        parts[:0] = [
            Part(manifest.version, s, file, saved.delta)
            for s in SECTIONS
            for file in getattr(saved, s)
            if file.buckets[0] < own.stop and own.start < file.buckets[1]
        ]
        if not saved.delta:
            return parts
    raise BadVersionError(f"version {chain[0].version} has a delta of {name!r} with no base")


def verify(directory: Directory, parts: Sequence[Part], staged: StagedContents) -> None:
    """Raises unless every part is whole, and suits the table."""
    with _decoded(directory, parts) as decoded:
        for part, arrays in zip(parts, decoded, strict=True):
            staged.check(part.section, arrays)


def read_table(directory: Directory, parts: Sequence[Part], staged: StagedContents) -> None:
    staged.reserve()
    with _decoded(directory, parts) as decoded:
        for part, arrays in zip(parts, decoded, strict=True):
            staged.add(part.section, arrays, delta=part.delta)


def overlapped(jobs: Iterable[Callable[[], _T]]) -> Generator[_T, None, None]:
    """Runs the jobs a few ahead of the caller, and gives their results in order.

    Close it, or jobs may still be running after the caller has failed.
    """
    with ThreadPoolExecutor(_IN_FLIGHT, "longtail-checkpoint") as pool:
        results: deque[Callable[[], _T]] = deque()
        for job in jobs:
            try:
                results.append(pool.submit(job).result)
            except RuntimeError:  # Pools take no work once the main thread has ended.
                results.append(job)
            if len(results) == _IN_FLIGHT:
                yield results.popleft()()
        while results:
            yield results.popleft()()


def _decoded(
    directory: Directory, parts: Sequence[Part]
) -> closing[Generator[Columns, None, None]]:
    return closing(overlapped(partial(_decode, directory, part) for part in parts))


def _encode(part: Columns) -> pa.Buffer:
    rows = columns.to_arrow(part)
    # Sized beforehand, since a growing stream would copy itself, and from pages that are resident.
    buffer = pa.py_buffer(borrow(rows.nbytes + (16 << 10)))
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
