"""Reading a file, and publishing one whole, at a local path or an fsspec URL."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeAlias

from longtail.errors import InvalidTypeError, InvalidValueError, LongtailError, StorageError
from longtail.urls import is_redacted, redacted

PathLike: TypeAlias = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[Any, str]:
    """The fsspec file system, or None for the local one, and the path within it."""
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
    from fsspec.core import url_to_fs
    from fsspec.implementations.dirfs import DirFileSystem
    from fsspec.implementations.local import LocalFileSystem

    secret = redacted(text) != text
    try:
        system, inner = url_to_fs(text)
    except (ImportError, ValueError) as error:
        # A parser's complaint may quote a piece of the password, which is then in no URL.
        quotable = isinstance(error, ImportError) or not secret
        reason = error if quotable else "check its protocol, and percent-encode its password"
        raise InvalidValueError(f"cannot open {text}: {reason}") from None
    except Exception as error:  # Some file systems log in at once.
        raise _failure(text, error) from None
    if isinstance(system, DirFileSystem):  # fsspec gives `dir::X` the root X, and the path X again.
        system, inner = system.fs, system.path
    elif isinstance(system, LocalFileSystem):
        return None, inner
    return _Discreet(system, text) if secret else system, inner


@dataclass(frozen=True)
class _Discreet:
    """The file system of a URL with a secret. Its errors, which may quote that, are replaced."""

    _system: Any
    _url: str = field(compare=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self._system, name)(*args, **kwargs)
            except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
                raise type(error)(redacted(str(error))) from None
            except Exception as error:
                raise _failure(self._url, error) from None

        return call


def _failure(url: str, error: Exception) -> StorageError:
    failure = StorageError(f"cannot use {url}: {type(error).__name__}: {error}")
    failure.errno = getattr(error, "errno", None)
    return failure


def absolute(place: str) -> str:
    """A path that means the same from any working directory. A URL already does."""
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


def opened(path: PathLike) -> IO[bytes]:
    system, inner = locate(path)
    file: IO[bytes] = (system.open if system else open)(inner, "rb")
    return file


@contextmanager
def publishing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that appears at `path`, whole and durable, only if the block succeeds."""
    system, inner = locate(path)
    if system:
        draft = f"{inner}.{uuid.uuid4().hex}.tmp"
        try:
            with system.open(draft, "wb") as file:
                yield file
            system.mv(draft, inner)
        finally:
            if system.exists(draft):
                system.rm_file(draft)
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
    """With its parents, durably."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: PathLike) -> None:
    """Makes a file's contents, or a directory's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
