"""TFRecords of `tf.Example`, parsed by protobuf. Each feature is a column."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from longtail.data.chunk import Chunk
from longtail.data.formats.decode import ByteStream
from longtail.data.formats.lines import BLOCK_BYTES, MAX_ROW_BYTES, PROBE_BYTES
from longtail.data.formats.reader import Job, Part, Reader
from longtail.errors import InvalidValueError

_LENGTH = struct.Struct("<QI")  # With its checksum. The record follows, and then its own.
_CHECKSUM = struct.Struct("<I")
_TYPES = {"bytes": pa.binary(), "floats": pa.float32(), "integers": pa.int64()}
# A feature with no values is nothing at all, or an empty list of some kind, packed or not.
_EMPTY = pa.array(
    [b"", b"\x0a\0", b"\x12\0", b"\x1a\0", b"\x12\2\x0a\0", b"\x1a\2\x0a\0"], pa.large_binary()
)


def _messages() -> tuple[Any, Any]:
    """`Example` and `Feature`, in a pool of their own, so that TensorFlow's cannot clash.

    An example's features stay bytes. Joined, a column's then parse as one feature that has all
    their values, which is far quicker than one at a time.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages: dict[str, dict[str, Any]] = {
        "Example": {"features": "Features", "sequences": field.TYPE_BYTES},
        "Features": {"feature": ["FeatureEntry"]},
        "FeatureEntry": {"key": field.TYPE_STRING, "value": field.TYPE_BYTES},
        "Feature": {"bytes": "Bytes", "floats": "Floats", "integers": "Integers"},
        "Bytes": {"value": [field.TYPE_BYTES]},
        "Floats": {"value": [field.TYPE_FLOAT]},
        "Integers": {"value": [field.TYPE_INT64]},
    }
    for name, fields in messages.items():
        is_entry = name == "FeatureEntry"
        message = (file.message_type[-1].nested_type if is_entry else file.message_type).add()
        message.name, message.options.map_entry = name, is_entry
        for number, (key, kind) in enumerate(fields.items(), 1):
            added = message.field.add(name=key, number=number, label=field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                [kind], added.label = kind, field.LABEL_REPEATED
            if isinstance(kind, str):
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = kind
    classes = message_factory.GetMessages([file], DescriptorPool())
    return classes["Example"], classes["Feature"]


_Example, _Feature = _messages()


def is_tfrecord(head: bytes) -> bool:
    """Whether a file starts with a length and the checksum of that."""
    return len(head) >= _LENGTH.size and _LENGTH.unpack_from(head)[1] == _checksum(head[:8])


def framed(record: bytes) -> bytes:
    """A record as a file holds it, between its length and its checksum."""
    length = _LENGTH.pack(len(record), _checksum(len(record).to_bytes(8, "little")))
    return length + record + _CHECKSUM.pack(_checksum(record))


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class TFRecordFile(Reader):
    """Each example is a row, in which a feature that is left out or empty is a missing value."""

    omits_missing = True

    def __init__(self, stream: ByteStream) -> None:
        self.name, self._stream = stream.path, stream
        self.columns, self._saw_all = [], False
        with stream.open() as (file, _):
            self._add_columns(*next(self._blocks(file)))
        if not self.columns:
            raise InvalidValueError(f"{self.name} has no tf.Example with features; write it again")

    def find_all_columns(self, part: Part | None = None) -> None:
        """Look for features in every block, or in a part of each."""
        if not self._saw_all:
            self._saw_all = part is None
            with self._stream.open() as (file, _):
                for records, first in self._blocks(file):
                    span = part(len(records)) if part else slice(0, None)
                    self._add_columns(records[span], first + span.start)

    def estimate_rows(self) -> int:
        """Count the rows of a small file; extrapolate from the start of a large one."""
        with self._stream.open() as (file, raw):
            rows = 0
            for count, (records, _) in enumerate(self._blocks(file), 1):
                rows += len(records)
                if count * BLOCK_BYTES >= PROBE_BYTES:
                    read = raw.tell()
                    return round(rows * raw.seek(0, 2) / read)
        return rows

    def _jobs(self, own: list[str]) -> Generator[Job]:
        with self._stream.open() as (file, _):
            for records, first in self._blocks(file):
                yield functools.partial(self._chunk, records, own, first)

    def _blocks(self, file: IO[bytes]) -> Iterator[tuple[list[bytes], int]]:
        """Records whose checksums hold, each list with the number of records before it."""
        records: list[bytes] = []
        first = size = 0
        while head := file.read(_LENGTH.size):
            number = first + len(records)
            if not is_tfrecord(head):
                raise self._damaged(number)
            if (length := _LENGTH.unpack(head)[0]) > MAX_ROW_BYTES:
                raise InvalidValueError(
                    f"{self._place(number)} is over {MAX_ROW_BYTES >> 20} MiB; shorten its features"
                )
            records.append(record := file.read(length))
            if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(record)):
                raise self._damaged(number)
            if (size := size + _LENGTH.size + length) >= BLOCK_BYTES:
                yield records, first
                records, first, size = [], number + 1, 0
        if records:
            yield records, first

    def _add_columns(self, records: Sequence[bytes], first: int) -> None:
        # A map has no order, so that of the names is the only one that every process would find.
        names = itertools.chain(self.columns, *self._examples(records, first))
        self.columns = sorted(set(names))

    def _examples(self, records: Sequence[bytes], first: int) -> list[Mapping[str, bytes]]:
        examples = []
        for number, record in enumerate(records, first):
            try:
                example = _Example.FromString(record)
            except DecodeError:
                raise self._not_examples(self._place(number)) from None
            if example.sequences:
                raise InvalidValueError(
                    f"{self._place(number)} is a tf.SequenceExample, which is not read; write it "
                    "as a tf.Example, with each sequence as one list"
                )
            examples.append(example.features.feature)
        return examples

    def _chunk(self, records: Sequence[bytes], own: list[str], first: int) -> Chunk:
        examples, columns = self._examples(records, first), []
        for name in own:
            place = f"{self.name}, records {first + 1} to {first + len(records)}, feature {name!r}"
            try:
                columns.append(_column([each.get(name, b"") for each in examples], place))
            except DecodeError:
                raise self._not_examples(place) from None
        cells = pa.record_batch(columns, own)
        return Chunk(cells, lambda row: self._place(first + row), self.decimal)

    def _place(self, number: int) -> str:
        return f"{self.name}, record {number + 1}"

    def _damaged(self, number: int) -> InvalidValueError:
        return InvalidValueError(
            f"{self.name} is a damaged TFRecord file (record {number + 1} is cut short or fails "
            "its checksum); copy or write it again"
        )

    def _not_examples(self, place: str) -> InvalidValueError:
        return InvalidValueError(
            f"{place}: this is no tf.Example; only TFRecords of those are read"
        )


def _column(features: list[bytes], place: str) -> pa.Array:
    """One serialized feature a row, as single values if no row has more, or else as lists."""
    merged = _Feature.FromString(b"".join(features))
    kinds = [kind for kind in _TYPES if getattr(merged, kind).value]
    if not kinds:
        return pa.nulls(len(features), pa.string())
    if len(kinds) > 1:
        raise InvalidValueError(f"{place} has both {kinds[0]} and {kinds[1]}; write it as one type")
    [kind] = kinds
    values = pa.array(getattr(merged, kind).value[:], _TYPES[kind])
    if kind == "bytes":
        with contextlib.suppress(pa.ArrowInvalid):
            values = values.cast(pa.string())
    empty = pc.is_in(pa.array(features, _EMPTY.type), _EMPTY).to_numpy(False)
    if len(values) == np.count_nonzero(~empty):
        return values.take(pa.array(np.cumsum(~empty) - 1, mask=empty))
    lengths = [len(getattr(_Feature.FromString(each), kind).value) for each in features]
    return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), values)
