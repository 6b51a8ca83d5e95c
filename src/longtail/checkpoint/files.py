"""All of a checkpoint's file access, behind one small interface that tests can fail at will."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail import files
from longtail.checkpoint.lease import Lease, lease
from longtail.errors import StateError


class Folder:
    """A local folder. Names are relative to it, with "/" between their parts."""

    def __init__(self, root: str) -> None:
        self.root = root

    def where(self, name: str = "") -> str:
        """The full path or URL, for messages too."""
        if not name:
            return self.root
        return self.root + name if self.root.endswith("/") else f"{self.root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.where(folder))
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        with os.scandir(self.where(folder)) as entries:
            return {entry.name: entry.stat().st_size for entry in entries}

    def exists(self, name: str) -> bool:
        """Raises when it cannot tell: taking a passing error for "no" would get files deleted."""
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def size(self, name: str) -> int:
        return os.path.getsize(self.where(name))

    def read(self, name: str) -> NDArray[np.uint8]:
        # Not mapped: a file that shrinks or a disk that fails must raise, not end the process.
        with open(self.where(name), "rb") as file:
            data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
            return data[: file.readinto(data.data)]

    def make(self, folder: str = "") -> None:
        files.make_directory(Path(self.where(folder)))

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Returns once the contents are durable. The name is, after a `publish` beside it."""
        with open(self.where(name), "wb") as file:
            file.writelines(chunks)
        files.sync(self.where(name))

    def publish(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and never before those written beside it."""
        files.sync(Path(self.where(name)).parent)
        with files.publishing(self.where(name)) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        path = Path(self.where(name))
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            files.sync(path.parent)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a second writer. The system releases the lock if its holder dies."""
        with open(self.where(".lock"), "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StateError(
                    f"another writer is saving to {self.root}; give each its own directory"
                ) from None
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a child was forked.


class RemoteFolder(Folder):
    """A folder of an fsspec file system. Nothing is renamed: object stores cannot.

    A put is atomic there. Where it is not, a torn file fails its checksum.
    """

    def __init__(self, url: str, system: Any, path: str) -> None:
        super().__init__(url)
        self._system, self._root = system, path.rstrip("/")
        self._lease: Lease | None = None

    def where(self, name: str = "") -> str:
        """A query that is not part of the path, such as a signature, stays at the end."""
        start, mark, query = self.root.partition("?")
        if not (name and mark) or "?" in self._root:
            return super().where(name)
        return f"{start.rstrip('/')}/{name}?{query}"

    def _path(self, name: str) -> str:
        path = f"{self._root}/{name}".rstrip("/")
        self._system.invalidate_cache(path)  # Another process may have written since.
        return path

    def names(self, folder: str = "") -> list[str]:
        try:
            return list(self.sizes(folder))
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        entries = self._system.ls(self._path(folder), detail=True)
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def size(self, name: str) -> int:
        return int(self._system.size(self._path(name)) or 0)  # A folder may have None.

    def read(self, name: str) -> NDArray[np.uint8]:
        return np.frombuffer(self._system.cat_file(self._path(name)), np.uint8)

    def make(self, folder: str = "") -> None:
        self._system.makedirs(self._path(folder), exist_ok=True)

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        data = b"".join(chunks)
        self._confirm_lease()
        self._system.pipe_file(self._path(name), data)

    def publish(self, name: str, data: bytes) -> None:
        self.write(name, [data])

    def remove(self, name: str) -> None:
        # Not `rm`, which would take the "*" or "[" in a user's path for a pattern.
        path = self._path(name)
        self._confirm_lease()
        with suppress(FileNotFoundError):
            if not self._system.isdir(path):
                self._system.rm_file(path)
                return
            for child in self.names(name):
                self.remove(f"{name}/{child}")
            if self.exists(name):
                self._system.rmdir(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lease(self._system, self._path(".lock"), self.root) as self._lease:
            try:
                yield
            finally:
                self._lease = None

    def _confirm_lease(self) -> None:
        if self._lease and not self._lease.renew():
            raise StateError(
                f"another writer took over {self.root} while this one was stalled; give each its "
                "own directory"
            )


def open_folder(path: files.PathLike) -> Folder:
    system, inner = files.locate(path)
    return RemoteFolder(os.fspath(path), system, inner) if system else Folder(inner)
