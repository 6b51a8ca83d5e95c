"""The manifest: the file that makes a version exist, and vouches for all its other files."""

import json
import re
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from longtail import _core
from longtail.errors import CheckpointError
from longtail.table.shard import BUCKETS
from longtail.table.snapshot import Header

FORMAT = 1

_CHECKSUM = re.compile(rb'"checksum": "([0-9a-f]{16})"')


class BadVersionError(CheckpointError):
    """A version is damaged, incomplete, foreign or too new. An older one may still be whole."""


class ForeignVersionError(BadVersionError):
    """A version is another run's, or too new to read. It may be whole, so it is never deleted."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class File(_Record):
    name: str = Field(pattern=r"^\w[\w.-]*$")  # Never a path out of the version's folder.
    size: int = Field(ge=0)
    xxh64: str


class TableFile(File):
    buckets: tuple[int, int] = (0, BUCKETS)  # Its keys' hash buckets lie in this half-open range.


class SavedTable(_Record):
    header: Header
    delta: bool
    removed: list[TableFile] = []
    rows: list[TableFile] = []
    pending: list[TableFile] = []
    bloom: list[TableFile] = []

    @property
    def files(self) -> list[File]:
        return [*self.removed, *self.rows, *self.pending, *self.bloom]


class Parent(_Record):
    version: int
    id: str

    @classmethod
    def of(cls, manifest: "Stamp") -> "Parent":
        return cls(version=manifest.version, id=manifest.id)


class Stamp(_Record):
    """What the manifests of checkpoints and of bundles share: a version's place in its chain."""

    format: int = FORMAT
    checksum: str = "0" * 16
    run: str
    version: int
    id: str
    parent: Parent | None
    created: str

    @property
    def parts(self) -> list[File]:
        """The files that the version's descendants need."""
        raise NotImplementedError

    @property
    def own_parts(self) -> list[File]:
        """The files that only the version itself needs."""
        return []


class Manifest(Stamp):
    tables: dict[str, SavedTable]
    dense: File
    extra: Any = None

    @property
    def parts(self) -> list[File]:
        return [file for table in self.tables.values() for file in table.files]

    @property
    def own_parts(self) -> list[File]:
        return [self.dense]


AnyStamp = TypeVar("AnyStamp", bound=Stamp)


def checksum(data: Any) -> str:
    return f"{_core.xxh64(np.frombuffer(data, np.uint8)):016x}"


def encode(manifest: Stamp) -> bytes:
    """Encodes a manifest as JSON. Its checksum is of the same bytes with zeros in its place."""
    blank = json.dumps(manifest.model_dump() | {"checksum": "0" * 16}, indent=1).encode()
    return _CHECKSUM.sub(f'"checksum": "{checksum(blank)}"'.encode(), blank, count=1)


def decode(data: bytes, where: str, kind: type[AnyStamp]) -> AnyStamp:
    try:
        fields = json.loads(data)
        newer = fields["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadVersionError(f"{where} is damaged: it is not a manifest") from None
    if newer:
        raise ForeignVersionError(
            f"{where} has format {fields['format']}, but this release reads up to {FORMAT}; "
            "upgrade Longtail"
        )
    blank = _CHECKSUM.sub(b'"checksum": "0000000000000000"', data, count=1)
    if fields.get("checksum") != checksum(blank):
        raise BadVersionError(f"{where} is damaged: its checksum does not match")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise BadVersionError(f"{where} is damaged: {field}: {problem['msg']}") from None
