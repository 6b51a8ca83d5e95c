"""All of a checkpoint's file access, behind one small interface that tests can fail at will."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail import files
from longtail.checkpoint.lease import Lease, lease, outlast
from longtail.errors import StateError
from longtail.stores import RemoteStore
from longtail.urls import with_path


class Folder:
    """A local folder. Names are relative to it, with "/" between their parts."""

    def __init__(self, root: str) -> None:
        self.root = root

    def where(self, name: str = "") -> str:
        """Returns a name's full path or URL, which messages use too."""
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
        """Whether a name exists. It raises if it cannot tell: a false "no" would delete files."""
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
        """Writes a file's contents durably. Its name is durable after a `publish` beside it."""
        with open(self.where(name), "wb") as file:
            file.writelines(chunks)
        files.sync(self.where(name))

    def publish(self, name: str, data: bytes) -> None:
        """Writes a file atomically. It never appears before those written beside it."""
        files.sync(Path(self.where(name)).parent)
        with files.publishing(self.where(name)) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        path = Path(self.where(name))
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            files.sync(path.parent)

    def outlast_dead_writer(self) -> None:
        """Waits for the lock of a writer that has died to end. Here, it ends with the writer."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder, or raises if another writer has. The lock dies with its holder."""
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

    def __init__(self, url: str, store: RemoteStore) -> None:
        super().__init__(url)
        self._store, self._root = store, store.root.rstrip("/")
        self._lease: Lease | None = None

    def where(self, name: str = "") -> str:
        return with_path(self.root, self._root, self._path(name)) if name else self.root

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def names(self, folder: str = "") -> list[str]:
        try:
            return list(self.sizes(folder))
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        entries = self._store.entries(self._path(folder))
        return {name: info["size"] for name, info in entries.items()}

    def size(self, name: str) -> int:
        return int(self._store.info(self._path(name))["size"] or 0)  # A folder may have None.

    def read(self, name: str) -> NDArray[np.uint8]:
        return np.frombuffer(self._store.read(self._path(name)), np.uint8)

    def make(self, folder: str = "") -> None:
        self._store.make_folder(self._path(folder))

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        data = b"".join(chunks)
        self._change(lambda: self._store.write(self._path(name), data))

    def publish(self, name: str, data: bytes) -> None:
        self.write(name, [data])

    def remove(self, name: str) -> None:
        # Not `rm`, which would take the "*" or "[" in a user's path for a pattern.
        path = self._path(name)
        with suppress(FileNotFoundError):
            if self._store.info(path)["type"] != "directory":
                self._change(lambda: self._store.remove(path))
                return
            for child in self.names(name):
                self.remove(f"{name}/{child}")
            if self.exists(name):
                self._change(lambda: self._store.remove_folder(path))

    def outlast_dead_writer(self) -> None:
        outlast(self._store, self._path(".lock"), self.root)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lease(self._store, self._path(".lock"), self.root) as self._lease:
            try:
                yield
            finally:
                self._lease = None

    def _change(self, change: Callable[[], None]) -> None:
        """Makes a change, confirming the lease before each try, since an outage may outlast it."""

        def confirmed() -> None:
            if self._lease and not self._lease.renew():
                raise StateError(
                    f"another writer took over {self.root} while this one was stalled; give each "
                    "its own directory"
                )
            change()

        self._store.retrying(confirmed)


def open_folder(path: files.PathLike, *, waits: bool = True) -> Folder:
    """Opens the folder at a path or URL. Unless it `waits`, a store's outage is a `StoreError`."""
    store, inner = files.locate(path)
    if store is None:
        return Folder(inner)
    return RemoteFolder(os.fspath(path), store if waits else store.hurried())
