"""A table's rows as Arrow IPC files of bounded size."""

import pyarrow as pa

from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError, File, SavedTable
from longtail.table import snapshot
from longtail.table.snapshot import Columns, Staged
from longtail.table.table import Table

PART_BYTES = 16 << 20


def write_table(directory: Directory, version: int, number: int, table: Table) -> SavedTable:
    """Files are named by number, since a table's name may be any text."""
    with table._writing() as core:
        files = [
            directory.write(version, f"table{number}-rows{part}.arrow", _encode(columns))
            for part, columns in enumerate(snapshot.scan_rows(core, table.dim, PART_BYTES))
        ]
        return SavedTable(header=snapshot.header_of(table), rows=files)


def read_table(directory: Directory, version: int, saved: SavedTable, table: Table) -> Staged:
    staged = Staged(table, saved.header)
    for file in saved.rows:
        staged.add_rows(_decode(directory, version, file))
    staged.check_complete()
    return staged


def _encode(columns: Columns) -> pa.Buffer:
    rows, sink = snapshot.to_arrow(columns), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def _decode(directory: Directory, version: int, file: File) -> Columns:
    data = directory.read(version, file)
    try:
        batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
        batch.validate(full=True)
        return snapshot.from_arrow(batch)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadVersionError(
            f"{directory.where(version, file.name)} is damaged: {error}"
        ) from None
