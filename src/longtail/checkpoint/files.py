"""All of a checkpoint's file access, behind one small interface that tests can fail at will."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidTypeError, StateError

PathLike: TypeAlias = str | os.PathLike[str]


class Folder:
    """A local folder. Names are relative to it, with "/" between their parts."""

    def __init__(self, root: str) -> None:
        self.root = root

    def where(self, name: str = "") -> str:
        """The full path, for messages too."""
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.where(folder))
        except FileNotFoundError:
            return []

    def exists(self, name: str) -> bool:
        return os.path.exists(self.where(name))

    def size(self, name: str) -> int:
        return os.path.getsize(self.where(name))

    def read(self, name: str) -> NDArray[np.uint8]:
        # Not mapped: a file that shrinks or a disk that fails must raise, not end the process.
        return np.fromfile(self.where(name), np.uint8)

    def make(self, folder: str = "") -> None:
        _make_durable(Path(self.where(folder)))

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Returns once the contents are durable. The name is, after a `publish` beside it."""
        _write_synced(Path(self.where(name)), chunks)

    def publish(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, and never before those written beside it."""
        write_atomically(self.where(name), data)

    def remove(self, name: str) -> None:
        path = Path(self.where(name))
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            _sync_directory(path.parent)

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


def open_folder(path: PathLike) -> Folder:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        raise InvalidTypeError(f"a checkpoint's path must be text or a Path, not {path!r}")
    return Folder(os.path.expanduser(text))


def write_atomically(path: PathLike, data: bytes) -> None:
    """Publishes a small local file: write, sync, rename."""
    target = Path(path)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        _write_synced(temporary, [data])
        _sync_directory(target.parent)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _write_synced(path: Path, chunks: Iterable[Any]) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def _make_durable(path: Path) -> None:
    if not path.is_dir():
        _make_durable(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
