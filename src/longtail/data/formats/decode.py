"""A file as a stream of bytes, however it is compressed, or of UTF-8, however it is encoded."""

import contextlib
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import filetype
import pyarrow as pa
from isal import igzip, isal_zlib

from longtail.data.formats.foreign import refuse_npz
from longtail.data.formats.places import opened_data
from longtail.errors import InvalidValueError, LongtailError

# Rows are estimated from how far the raw file has been read, which a long read-ahead would skew.
igzip.READ_BUFFER_SIZE = 64 << 10

_DAMAGE = (
    OSError,
    EOFError,
    pa.ArrowException,
    zipfile.BadZipFile,
    isal_zlib.error,
    lzma.LZMAError,
    zlib.error,
)
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": igzip.open,
    "xz": lzma.open,
    "zstd": partial(pa.input_stream, compression="zstd"),
    "bzip2": partial(pa.input_stream, compression="bz2"),
    "lz4": partial(pa.input_stream, compression="lz4"),
    "zlib": partial(pa.input_stream, compression="gzip"),  # Arrow's codec reads both.
    "zip": zipfile.ZipFile,
}
_ZLIB = (b"x\x9c", b"x\xda")


class ByteStream:
    """Opens a file without its compression, any number of times.

    Args:
        magic: the file's first bytes.
    """

    def __init__(self, path: str, magic: bytes) -> None:
        kind = filetype.archive_match(magic)
        name = kind and kind.mime.removeprefix("application/").removeprefix("x-")
        name = "zlib" if magic.startswith(_ZLIB) else name
        self.path = path
        self.compression: str | None = name if name in _DECOMPRESSORS else None

    def read(self, size: int) -> bytes:
        """Return the first `size` bytes of the contents."""
        with self.open() as (stream, _):
            return bytes(stream.read(size))

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """Open the contents, and the raw file under them. Only the last read is short."""
        with opened_data(self.path) as raw, self._naming_damage():
            stream = _DECOMPRESSORS[self.compression](raw) if self.compression else raw
            if isinstance(stream, zipfile.ZipFile):
                stream = self._only_member(stream)
            yield stream, raw

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        refuse_npz(self.path, names)
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise InvalidValueError(
                f"{self.path} is a spreadsheet, or an archive that is locked or has several files; "
                "save it as CSV, or unpack it"
            )
        return archive.open(names[0])

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:  # type: ignore[misc]  # isal declares its error as an instance.
            from_system = getattr(error, "errno", None) is not None
            if self.compression is None or from_system or isinstance(error, LongtailError):
                raise
            raise InvalidValueError(
                f"{self.path} is a damaged {self.compression} file ({error}); copy or compress it "
                "again"
            ) from None


class TextStream(ByteStream):
    """Opens a text file as UTF-8.

    Args:
        encoding: the user's setting, which only a byte order mark overrules.
    """

    def __init__(self, path: str, magic: bytes, encoding: str | None) -> None:
        super().__init__(path, magic)
        self.encoding = "utf-8"
        found = json.detect_encoding(self.read(4))
        if encoding and found not in ("utf-8-sig", "utf-16", "utf-32"):
            self.encoding = encoding
        else:
            self.encoding = found.removesuffix("-sig")  # The readers skip that mark themselves.

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, IO[bytes]]]:
        with super().open() as (stream, raw):
            try:
                if self.encoding != "utf-8":
                    stream = pa.transcoding_input_stream(
                        pa.input_stream(stream), self.encoding, "utf-8"
                    )
                yield stream, raw
            except UnicodeError as error:
                raise InvalidValueError(
                    f"{self.path} is not {self.encoding} text ({error}); set data.encoding, or "
                    "convert the file to UTF-8"
                ) from None
