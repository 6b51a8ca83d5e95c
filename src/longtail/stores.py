"""A file system behind a URL. Every call to one goes through here.

fsspec's own listings may be stale, and its `exists`, `isdir`, `walk` and `glob` take any error for
"not there". Here nothing is cached, and a failure is a `StoreError`, never an answer.
"""

import contextlib
import copy
import dataclasses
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


class Store:
    """Once a store has answered, its outages are waited out, unless this is a `hurried` copy.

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
        return isinstance(other, Store) and self.system == other.system

    def hurried(self) -> "Store":
        """A copy whose calls raise within seconds of an outage, and at once while it lasts."""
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
        """For a look at a place that may be none of the user's, so a refusal counts as no."""

        def look() -> bool:
            try:
                return bool(self.info(path))
            except (*_ANSWERS, StoreError) as error:
                if isinstance(error, StoreError) and error.outage:
                    raise
                return False

        return self.retrying(look)

    def entries(self, folder: str) -> dict[str, Info]:
        """What is in a folder, by name. The marker that a console leaves for it is not."""
        listing = self.call(folder, lambda: self.system.ls(folder, detail=True))
        own = f"{folder.rstrip('/')}/"
        return {
            info["name"].rstrip("/").rpartition("/")[2]: info
            for info in listing
            if info["name"] != own
        }

    def files(self, folder: str) -> dict[str, Info]:
        """The files at any depth, by path."""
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
        """A file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self.call(path, lambda: self.system.rm_file(path))

    def make_folder(self, path: str) -> None:
        if self.has_folders:
            self.call(path, lambda: self.system.makedirs(path, exist_ok=True))

    def remove_folder(self, path: str) -> None:
        """An empty one."""
        if self.has_folders:
            self.call(path, lambda: self.system.rmdir(path))
        else:
            self.remove(f"{path}/")

    @contextlib.contextmanager
    def publishing(self, path: str) -> Iterator[IO[bytes]]:
        """A file that appears only if the block succeeds. It streams, so it cannot be retried."""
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
        """Leaves the call behind if the store is silent, and this is hurried or has to stop."""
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
        """Whether the store is up, be it to refuse."""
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
