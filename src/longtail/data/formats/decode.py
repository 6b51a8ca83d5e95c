"""A text file as a stream of UTF-8, however it is compressed or encoded."""

import codecs
import contextlib
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from longtail.data.formats.places import opened_data
from longtail.errors import InvalidValueError, LongtailError, LongtailWarning

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # A skippable frame, with which pzstd begins.
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
}
_BYTE_ORDER_MARKS = {  # The mark of UTF-32 begins with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_PROBE_BYTES = 128 << 10
_DAMAGE = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


class TextStream:
    """Opens a file any number of times.

    Args:
        magic: the file's first bytes.
        encoding: for a file without a byte order mark; UTF-8 unless it is plainly UTF-16.
    """

    def __init__(self, path: str, magic: bytes, encoding: str | None) -> None:
        self.path, self.encoding = path, "utf-8"
        self.compression = next((c for m, c in _COMPRESSIONS.items() if magic.startswith(m)), None)
        start = self.read(64)
        if encoding not in (None, "utf-8", "utf-8-sig") and self._is_unmarked_utf8():
            warnings.warn(
                f"{path} looks like UTF-8, but data.encoding is {encoding!r}, which garbles its "
                "ids; convert it, or save it with a byte order mark",
                LongtailWarning,
                stacklevel=1,
            )
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        self.encoding = next(marked, encoding or _unmarked(start))

    def read(self, size: int) -> bytes:
        """The first bytes."""
        with self.open() as (stream, _):
            return bytes(stream.read(size))

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """The text, and the raw file under it. Only the last read is short."""
        with opened_data(self.path) as raw, self._naming_damage():
            stream = self._decompressed(raw)
            if self.encoding != "utf-8":
                stream = pa.transcoding_input_stream(_native(stream), self.encoding, "utf-8")
            yield stream, raw

    def _is_unmarked_utf8(self) -> bool:
        """Other encodings hardly ever give valid UTF-8, beyond ASCII."""
        head = self.read(_PROBE_BYTES).rpartition(b"\n")[0]
        if head.isascii() or head.startswith(codecs.BOM_UTF8) or b"\0" in head:
            return False
        return head.decode(errors="replace").encode() == head

    def _decompressed(self, raw: IO[bytes]) -> Any:
        if self.compression is None:
            return raw
        if self.compression == "xz":
            return lzma.LZMAFile(raw)
        if self.compression != "zip":
            return pa.CompressedInputStream(_native(raw), self.compression)
        archive = zipfile.ZipFile(raw)
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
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
        except UnicodeError as error:
            raise InvalidValueError(
                f"{self.path} is not {self.encoding} text ({error}); set data.encoding, or convert "
                "the file to UTF-8"
            ) from None
        except _DAMAGE as error:
            from_system = getattr(error, "errno", None) is not None
            if self.compression is None or from_system or isinstance(error, LongtailError):
                raise
            raise InvalidValueError(
                f"{self.path} is a damaged {self.compression} file ({error}); copy or compress it "
                "again"
            ) from None


def _native(stream: Any) -> pa.NativeFile:
    return stream if isinstance(stream, pa.NativeFile) else pa.PythonFile(stream, mode="r")


def _unmarked(start: bytes) -> str:
    """In UTF-16, every other byte of ASCII text is zero."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) * 4 > len(start) and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return "utf-8"
