"""Remote file systems behind URLs. Every call to one goes through here, and outlasts an outage."""

import contextlib
import copy
import dataclasses
import io
import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import IO, Any, TypeAlias, TypeVar

from longtail import outages
from longtail.errors import InvalidValueError, StorageError
from longtail.outages import StoreError, ends, started
from longtail.urls import link_with_the_path, redacted, with_path

T = TypeVar("T")
Info: TypeAlias = dict[str, Any]
"""What fsspec tells of a file or folder: at least its `name`, `type` and `size`."""

SILENCE_SECONDS = 4.0  # After which a store that answers nothing is taken to be down.

_SLOW_SECONDS = 1.0
# They have keys, not folders. Their `makedirs` makes a bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "cos", "tos"}
_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError)

_MOST_AHEAD = 32 << 20
_PEEKED = 4096


@dataclasses.dataclass
class _Health:
    """What this process knows of one host or bucket.

    Attributes:
        refused: the paths whose refusal has been waited out in vain.
        recovery: after an outage, a look at whether the store answers again.
    """

    answered: bool = False
    refused: set[str] = dataclasses.field(default_factory=set)
    recovery: Future[bool] | None = None
    reason: str = ""


_healths: dict[str, _Health] = {}


class RemoteStore:
    """A remote file system. Once it has answered, outages are waited out, unless it is `hurried`.

    Attributes:
        root: the path that the URL names.
        has_folders: False for an object store.
        is_web: whether the URL is HTTP's.
        is_cached: whether it goes through one of fsspec's caches, as with `simplecache::`.
    """

    def __init__(self, url: str) -> None:
        self._url, self._waits, self._broken = url, True, False
        host = re.split(r"(?<!/)/(?!/)|\?", redacted(url).rpartition("::")[2])[0]
        self._health = _healths.setdefault(host, _Health())
        protocol = link_with_the_path(url).partition("://")[0]
        self.has_folders = protocol not in _OBJECT_STORES
        self.is_web = protocol in ("http", "https")
        self.is_cached = bool(re.search(r"cached?(://)?::", url))
        self.system, self.root = outages.wait_out(self._connect)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self.system == other.system

    def hurried(self) -> "RemoteStore":
        """Makes a copy that raises within seconds of an outage, and at once while it lasts."""
        other = copy.copy(self)
        other._waits = False
        return other

    def url(self, path: str) -> str:
        """The URL of another path, with the host, the query and the chain that this one has."""
        if "::" in self._url or self.is_web or self.system._get_kwargs_from_urls(self._url):
            return with_path(self._url, self.root, path)
        return str(self.system.unstrip_protocol(path))

    def info(self, path: str) -> Info:
        return dict(self.call(path, lambda: self.system.info(path)))

    def exists(self, path: str) -> bool:
        """Whether a path exists. A refusal counts as no, since the place may not be the user's."""

        def look() -> bool:
            try:
                return bool(self.info(path))
            except (*_ANSWERS, StoreError) as error:
                if isinstance(error, StoreError) and error.outage:
                    raise
                return False

        return self.retrying(look)

    def entries(self, folder: str) -> dict[str, Info]:
        """Lists a folder's entries by name, without the marker that a console leaves for it."""
        listing = self.call(folder, lambda: self.system.ls(folder, detail=True))
        own = f"{folder.rstrip('/')}/"
        return {
            info["name"].rstrip("/").rpartition("/")[2]: info
            for info in listing
            if info["name"] != own
        }

    def files(self, folder: str) -> dict[str, Info]:
        """Lists the files under a folder at any depth, by path."""
        if not self.has_folders:
            return dict(self.call(folder, lambda: self.system.find(folder, detail=True)))
        found, entries = {}, dict[str, Info]()
        with contextlib.suppress(FileNotFoundError):
            entries = self.entries(folder)
        for info in entries.values():
            if info["type"] != "directory":
                found[info["name"]] = info
            elif info["name"].rstrip("/") != folder.rstrip("/"):
                found |= self.files(info["name"])
        return found

    def read(self, path: str) -> bytes:
        return bytes(self.call(path, lambda: self.system.cat_file(path)))

    def write(self, path: str, data: bytes, **options: str) -> None:
        self.call(path, lambda: self.system.pipe_file(path, data, **options))

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self.call(path, lambda: self.system.rm_file(path))

    def make_folder(self, path: str) -> None:
        if self.has_folders:
            self.call(path, lambda: self.system.makedirs(path, exist_ok=True))

    def remove_folder(self, path: str) -> None:
        """Removes an empty folder."""
        if self.has_folders:
            self.call(path, lambda: self.system.rmdir(path))
        else:
            self.remove(f"{path}/")

    @contextlib.contextmanager
    def publishing(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file that appears only if the block succeeds. It streams, so is not retried."""
        draft = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            with self.call(draft, lambda: self.system.open(draft, "wb")) as file:
                yield file
            self.call(path, lambda: self.system.mv(draft, path))
        except BaseException as error:
            with contextlib.suppress(OSError):
                self.hurried().remove(draft)
            if outages.is_outage(error) and not isinstance(error, StorageError):
                raise outages.store_error(self._url, error, known=False) from None
            raise

    def retrying(self, work: Callable[[], T]) -> T:
        """Does `work`, and after a failure of the store starts it again, unless this is hurried."""
        return outages.wait_out(work) if self._waits else work()

    def call(self, path: str, call: Callable[[], T]) -> T:
        """Makes a call to `system` about `path`. It must be safe to make it twice."""
        refused, start = self._health.refused, time.monotonic()
        try:
            result = self.retrying(lambda: self._try(path, call))
        except StoreError as error:
            if not error.outage and time.monotonic() - start >= error.patience > 0:
                refused.add(path)
            raise
        refused.discard(path)
        return result

    def _try(self, path: str, call: Callable[[], T]) -> T:
        health = self._health
        if self._broken:
            type(self.system).clear_instance_cache()
            (self.system, _), self._broken = self._connect(), False
        try:
            self.system.invalidate_cache()
            result = self._watched(call) if self.system.async_impl else call()
        except StoreError:
            raise
        except Exception as error:
            outage = outages.is_outage(error)
            if isinstance(error, _ANSWERS) and not outage:
                # On the web, fsspec reports a refusal as a missing file.
                health.answered |= outages.http_status(error) not in (401, 403)
                raise type(error)(redacted(str(error))) from None
            self._broken = outage and not self.system.async_impl  # It may hold one connection.
            known = health.answered and (outage or path not in health.refused)
            raise outages.store_error(self._url, error, known=known) from None
        health.answered = True
        return result

    def _watched(self, call: Callable[[], T]) -> T:
        """Makes a call. If hurried or stopping, it abandons the call when the store is silent."""
        health = self._health
        hurried = not self._waits and health.answered
        if hurried and not self._has_recovered():
            raise ConnectionError(health.reason)
        job = started(call)
        while not ends(job, _SLOW_SECONDS):
            # A large file is slow too, so another call tells whether the store is there.
            impatient = hurried or outages.is_stopping()
            if impatient and not ends(started(self._answers), SILENCE_SECONDS) and not job.done():
                break
        error = job.exception() if job.done() else TimeoutError("the store does not answer")
        if error and hurried and outages.is_outage(error):
            # The call that was left behind must end first, or it might overtake a later one.
            health.reason = str(error)
            health.recovery = started(lambda: ends(job, None) and self._answers())
        if error:
            raise error
        return job.result()

    def _has_recovered(self) -> bool:
        look = self._health.recovery
        if look and look.done() and not look.result():
            ends(look := started(self._answers), _SLOW_SECONDS / 4)
            self._health.recovery = look
        return look is None or (look.done() and look.result())

    def _answers(self) -> bool:
        """Whether the store is up. A refusal counts as an answer."""
        try:
            self.system.info(self.root)
        except Exception as error:
            return not outages.is_outage(error)
        return True

    def _connect(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs
        from fsspec.implementations.dirfs import DirFileSystem

        url = self._url
        try:
            system, path = url_to_fs(url)
        except (ImportError, ValueError) as error:
            # A parser's complaint may quote a piece of the password, which is then in no URL.
            quotable = isinstance(error, ImportError) or redacted(url) == url
            reason = error if quotable else "check its protocol, and percent-encode its password"
            raise InvalidValueError(f"cannot open {url}: {reason}") from None
        except Exception as error:  # Some file systems log in at once.
            known = self._health.answered and outages.is_outage(error)
            raise outages.store_error(url, error, known=known) from None
        if isinstance(system, DirFileSystem):  # fsspec gives `dir::X` the root X, and the path X.
            system, path = system.fs, system.path
        if system.async_impl:  # Threads share it, so emptying its cache would not be enough.
            options = system.storage_options | {"use_listings_cache": False}
            system = type(system)(*system.storage_args, **options)
        return system, path


class StoreFile(io.BufferedIOBase):
    """A remote file that is open for reading.

    It fetches what is asked for, and reads ahead by as many bytes as have just been read in a row.
    So a look at a file costs only its bytes, and a long read takes few requests.
    """

    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store, self._path = store, path
        self._file: Any = None
        self._identity: object = None
        self._position = self._run = 0
        self._held, self._start = b"", 0
        self._failure: OSError | None = None
        self._call(self._opened)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Closes the file, and raises any failed read that a parser took for damage to it."""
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
        """Returns bytes that are already fetched, so that `readline` need not go byte by byte."""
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
