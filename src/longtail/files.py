"""Reads files, and writes them atomically, at a local path or an fsspec URL."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeAlias, cast

from longtail.errors import InvalidTypeError, InvalidValueError, LongtailError, StorageError
from longtail.stores import RemoteStore, StoreFile
from longtail.urls import is_redacted, redacted

PathLike: TypeAlias = str | os.PathLike[str]

_STAMPS = ("ETag", "etag", "generation", "LastModified", "mtime", "created")


def locate(path: PathLike) -> tuple[RemoteStore | None, str]:
    """Returns a path's store, or None for the local file system, and the path within it."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        raise InvalidTypeError(f"a path must be text or a Path, not {path!r}")
    if "://" not in text:
        return None, os.path.expanduser(text)
    if is_redacted(text):
        raise InvalidValueError(
            f"{text} was stored without its password or signature; give the whole URL again, as "
            "in the command that started the run"
        )
    from fsspec.implementations.local import LocalFileSystem

    store = RemoteStore(text)
    return None if isinstance(store.system, LocalFileSystem) else store, store.root


def bare(path: str) -> str:
    """Strips a URL's host and chain, as a stored run may do for a file of a folder."""
    store, inner = locate(path)
    return redacted(store.system.unstrip_protocol(inner)) if store else path


def absolute(place: str) -> str:
    """Makes a local path absolute. A URL is returned as it is."""
    return place if "://" in place else os.path.abspath(os.path.expanduser(place))


@contextmanager
def reporting(action: str, where: object) -> Iterator[None]:
    """Turns the system's errors into ones that say what was being done, and where."""
    try:
        yield
    except LongtailError:
        raise
    except OSError as error:
        failure = StorageError(f"cannot {action} {where}: {error}")
        failure.errno = error.errno
        raise failure from (error if redacted(str(where)) == str(where) else None)


def status(path: PathLike) -> tuple[int, str]:
    """Returns a file's size, and a stamp that changes when it is written. A store may give none."""
    store, inner = locate(path)
    if store:
        info = store.info(inner)
        return info["size"], str(next((info[key] for key in _STAMPS if info.get(key)), ""))
    found = os.stat(inner)
    return found.st_size, f"{found.st_ino}:{found.st_mtime_ns}:{found.st_ctime_ns}"


def opened(path: PathLike) -> IO[bytes]:
    store, inner = locate(path)
    return cast(IO[bytes], StoreFile(store, inner)) if store else open(inner, "rb")


@contextmanager
def publishing(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file that appears at `path`, whole and durable, only if the block succeeds."""
    store, inner = locate(path)
    if store:
        with store.publishing(inner) as file:
            yield file
    elif os.path.exists(inner) and not os.path.isfile(inner):
        with open(inner, "wb") as file:  # A device or a pipe must not be renamed over.
            yield file
    else:
        with _publishing_locally(Path(inner).resolve()) as file:
            yield file


@contextmanager
def _publishing_locally(path: Path) -> Iterator[IO[bytes]]:
    make_directory(path.parent)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def make_directory(path: Path) -> None:
    """Creates a directory and its parents, durably."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def uncache(path: str) -> None:
    """Lets the system reuse the memory that holds a synced file. A URL is left alone."""
    with suppress(OSError, AttributeError), open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(path: PathLike) -> None:
    """Makes a file's contents, or a directory's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
