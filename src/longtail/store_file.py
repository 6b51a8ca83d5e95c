"""A remote file that is read in ranges, through any outage."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

from longtail.outages import StoreError
from longtail.stores import Store

T = TypeVar("T")

_MOST_AHEAD = 32 << 20
_PEEKED = 4096


class StoreFile(io.BufferedIOBase):
    """Fetches what is asked for, and beyond it as many bytes as have just been read in a row.

    So a look at a file costs only its bytes, and a long read takes few requests.
    """

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._file: Any = None
        self._identity: object = None
        self._position = self._run = 0
        self._held, self._start = b"", 0
        self._failure: OSError | None = None
        self._call(self._opened)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A parser may take a failed read for damage to the file. The failure is raised instead."""
        self.close()
        if self._failure and isinstance(error, Exception) and error is not self._failure:
            raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._call(lambda: self._opened().seek(0, io.SEEK_END))
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(_MOST_AHEAD), b""))
        end = self._start + len(self._held)
        if not self._start <= self._position <= end:
            self._held, self._start, self._run, end = b"", self._position, 0, self._position
        data = self._slice(size)
        if missing := size - len(data):
            wanted = max(missing, min(self._run, _MOST_AHEAD))
            self._held = self._call(lambda: self._fetch(end, wanted))
            self._start, self._run = end, self._run + len(self._held)
            data += self._held[:missing]
        self._position += len(data)
        return data

    def peek(self, size: int = 0) -> bytes:
        """For `readline`, which would otherwise read byte by byte."""
        return self._slice(_PEEKED) if self._position >= self._start else b""

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._held = None, b""
        super().close()

    def _call(self, call: Callable[[], T]) -> T:
        try:
            return self._store.call(self._path, call)
        except OSError as error:
            self._failure = error
            raise

    def _slice(self, size: int) -> bytes:
        first = self._position - self._start
        return self._held[first : first + size]

    def _fetch(self, start: int, size: int) -> bytes:
        file, self._file = self._opened(), None  # One that has failed is not used again.
        if file.tell() != start:
            file.seek(start)
        data = file.read(size)
        while len(data) < size and (more := file.read(size - len(data))):
            data += more
        self._file = file
        return bytes(data)

    def _opened(self) -> Any:
        if self._file is None:
            # A web server may have no ranges, and then fsspec's own buffer is all that can seek.
            buffers = self._store.is_web or self._store.is_cached
            options = {} if buffers else {"cache_type": "none"}
            file = self._store.system.open(self._path, "rb", **options)
            details = getattr(file, "details", {})
            identity = [details.get(key) for key in ("size", "ETag", "etag", "generation")]
            if self._identity not in (None, identity):
                raise StoreError(f"{self._store.url(self._path)} changed while it was being read")
            self._file, self._identity = file, identity
        return self._file
