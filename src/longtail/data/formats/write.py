"""Write batches of results as CSV, TSV or Parquet."""

import csv
import gzip
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longtail.data.cells import as_text, is_list, is_numeric, plain
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.files import PathLike, publishing, reporting

_OTHER_FORMATS = re.compile(
    r"\.((nd)?jsonl?(\.gz)?|parquet\.gz|pq|arrow|feather|orc|avro|npy|xlsx?|zip|zst|bz2|xz|lz4)$",
    re.IGNORECASE,
)
_FORMULA = re.compile(r"[=@\t\r]|[-+](?!\d*\.?\d*([eE][-+]?\d+)?\Z)")
_CAREFUL = r'^[-+=@]|[",\t\r\n]'


def write_text(batches: Iterator[pa.RecordBatch], file: TextIO, delimiter: str = ",") -> None:
    """Write a header and rows. Text that a spreadsheet would run gets a leading apostrophe."""
    first = next(batches)
    # The writer quotes only the line breaks that its own terminator holds, so give it both.
    writer = csv.writer(_UnixLines(file), delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(map(_inert, first.schema.names))
    for batch in itertools.chain([first], batches):
        if (lines := _plain_lines(batch, delimiter)) is None:
            writer.writerows(zip(*map(_as_text, batch.columns), strict=True))
        else:
            file.write(lines)


def write_file(batches: Iterator[pa.RecordBatch], path: PathLike) -> None:
    """Write the format that the name asks for. The file appears whole or not at all."""
    suffixes = [suffix.lower() for suffix in PurePath(path).suffixes[-2:]]
    if _OTHER_FORMATS.search(PurePath(path).name):
        raise InvalidValueError(
            f"cannot write {path} in the format of its name; end that in .csv, .tsv, .csv.gz or "
            ".parquet"
        )
    with reporting("write", path), publishing(path) as file:
        if suffixes[-1:] == [".parquet"]:
            _write_parquet(batches, file)
            return
        raw = gzip.GzipFile("", "wb", 6, file) if suffixes[-1:] == [".gz"] else file
        with io.TextIOWrapper(raw, "utf-8", newline="") as text:
            write_text(batches, text, "\t" if ".tsv" in suffixes else ",")


class _UnixLines:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, row: str) -> int:
        return self._file.write(row[:-2] + "\n")


def _write_parquet(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> None:
    first = next(batches)
    with pq.ParquetWriter(file, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            for ours, theirs in zip(first.schema, batch.schema, strict=True):
                if ours.type != theirs.type:
                    raise InvalidValueError(
                        f"column {ours.name!r} is {ours.type} in one input and {theirs.type} in "
                        "another; write CSV, or one Parquet file for each input"
                    )
            writer.write_batch(batch)


def _plain_lines(batch: pa.RecordBatch, delimiter: str) -> str | None:
    """Has Arrow write the rows, unless a cell may need quotes, an apostrophe or other care."""
    texts = []
    for column in map(plain, batch.columns):
        if is_list(column.type) and is_numeric(column.type.value_type):
            column = as_text(column)
        elif column.type == pa.string():
            if pc.any(pc.match_substring_regex(column, _CAREFUL)).as_py():
                return None
        elif not is_numeric(column.type) and column.type != pa.bool_():
            return None
        texts.append(column.cast(pa.string()).fill_null(""))
    lines = pc.binary_join_element_wise(*texts, delimiter)
    if not pc.min(pc.binary_length(lines)).as_py():  # An empty line needs quotes.
        return None
    return str(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]) + "\n"


def _as_text(column: pa.Array) -> list[Any]:
    column = plain(column)
    if is_numeric(column.type) or column.type == pa.bool_():
        return list(column.cast(pa.string()).to_pylist())  # The fewest digits that read back.
    if is_list(column.type) and is_numeric(column.type.value_type):
        return list(as_text(column).to_pylist())
    cells = column.to_pylist()
    if is_list(column.type):
        cells = ["|".join(map(_cell_text, cell or ())) for cell in cells]
    return [_inert(_cell_text(cell)) for cell in cells]


def _cell_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)


def _inert(text: str) -> str:
    if not _FORMULA.match(text):
        return text
    warnings.warn(
        "text that a spreadsheet would run as a formula was written with a leading apostrophe; "
        "write to a .parquet file to keep it exact",
        LongtailWarning,
        stacklevel=1,
    )
    return "'" + text
