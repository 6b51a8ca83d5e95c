"""From what a user names (files, folders, globs, URLs) to a list of files."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from longtail.data.formats.lakes import Lakes, refuse_within
from longtail.errors import InvalidValueError
from longtail.files import PathLike, locate, opened, reporting
from longtail.stores import Info, RemoteStore
from longtail.urls import redacted

_NOT_DATA = re.compile(
    r"(readme|license|licence|manifest)(\..*)?|~\$.*|.*~"
    r"|.*\.(crc|md5|sha1|sha256|md|tmp|temp|part|partial|inprogress|lock|toml|ya?ml|py|ipynb)",
    re.IGNORECASE,
)
_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

_Match = tuple[str, bool, int | None]  # A path, whether it is a folder, and its size.


class Place(NamedTuple):
    """A file, and the folder or pattern that it was found by (or else itself)."""

    path: str
    root: str

    @property
    def partitions(self) -> dict[str, str]:
        """The columns that Hive keeps in folder names, as in `day=3/part-0.parquet`."""
        return partitions_of(self.path.rpartition("/")[0])


class Status(NamedTuple):
    """What the file system tells of a file. Where there are no inodes, `inode` is 0."""

    size: int
    stamp: str
    inode: int

    def may_continue(self, earlier: "Status") -> bool:
        """Whether this may be that file, untouched or longer, and not another with its inode."""
        return self.size > earlier.size or self == earlier


@contextlib.contextmanager
def opened_data(path: str) -> Iterator[IO[bytes]]:
    """An open file. Whatever its file system raises names the file."""
    with reporting("read", path), opened(path) as file:
        yield file


def partitions_of(folder: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in redacted(folder).split("/"))
    named = ((key, value) for key, equals, value in pairs if key and equals)
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in named}


def status_of(path: str) -> Status | None:
    """None if there is no such file."""
    store, inner = locate(path)
    with contextlib.suppress(FileNotFoundError):
        return _status(store.info(inner)) if store else _local_status(inner)
    return None


def data_files(folder: PathLike) -> dict[str, Status | None]:
    """The files at any depth, with numbers in order, but not the hidden, empty or unfinished.

    A file has no status if the listing does not tell it, or if it is a broken link.
    """
    return _data_files(*locate(folder))


def expand(given: PathLike, lakes: Lakes | None = None) -> list[Place]:
    """The files that one path, folder, pattern or URL stands for. There is at least one."""
    (store, inner), lakes = locate(given), lakes or Lakes()
    name = os.fspath(given) if store else inner
    with reporting("list", name):
        kind = _kind(store, inner)
        if kind == "file":
            lakes.refuse_around(store, os.path.dirname(inner if store else os.path.realpath(inner)))
            return [Place(name, name.rpartition("/")[0])]
        if kind == "directory":
            lakes.refuse_around(store, inner)
            found, root, what = [*_data_files(store, inner)], name, "has no data files"
        elif glob.has_magic(inner):
            root = re.split(r"[^/]*[*?[]", name)[0]
            found, what = _matches(store, inner, lakes), "matches no data files"
        elif kind:
            raise InvalidValueError(f"{name} is a pipe or a device; save the data to a file")
        else:
            found, root, what = [], name, "does not exist"
    if not found:
        secret = "" if redacted(name) == name else ", and that its password or signature is valid"
        raise InvalidValueError(f"{name} {what}; check the path{secret}")
    return [Place(path, root) for path in found]


def _data_files(store: RemoteStore | None, folder: str) -> dict[str, Status | None]:
    if store:
        listing = store.files(folder).items()
        found = {
            path: _status(info) if info["size"] is not None else None for path, info in listing
        }
    else:
        found = dict(_local_files(folder))
    refuse_within(store, found)
    # Split by hand, since a followed folder is listed all the time and pathlib is slow.
    kept = {
        store.url(path) if store else path: status
        for path, status in found.items()
        if (not status or status.size)
        and _is_data(tuple(filter(None, path.removeprefix(folder).split("/"))))
    }
    return {path: kept[path] for path in sorted(kept, key=natural_order)}


def _local_files(folder: str) -> Iterator[tuple[str, Status | None]]:
    def heed(error: OSError) -> None:
        """A folder within it may go while it is listed."""
        if error.filename == folder or not isinstance(error, FileNotFoundError):
            raise error

    for parent, _, names in os.walk(folder, onerror=heed, followlinks=True):
        for path in (os.path.join(parent, name) for name in names):
            try:
                yield path, _local_status(path)
            except FileNotFoundError:
                if os.path.lexists(path):  # A broken link is reported when it is opened.
                    yield path, None


def _matches(store: RemoteStore | None, pattern: str, lakes: Lakes) -> list[str]:
    found: list[str] = []
    named = PurePosixPath(pattern).parts[:-1]
    matches = _remote_glob(store, pattern, lakes) if store else _local_glob(pattern)
    for path, is_folder, size in matches:
        lakes.refuse_around(store, os.path.dirname(path))
        *folders, name = PurePosixPath(path).parts
        if not _is_data((*(folder for folder in folders if folder not in named), name)):
            continue
        if is_folder:
            found += _data_files(store, path)
        elif size != 0:
            found.append(store.url(path) if store else path)
    return sorted(set(found), key=natural_order)


def _local_glob(pattern: str) -> Iterator[_Match]:
    for path in glob.glob(pattern, recursive=True):
        yield path, os.path.isdir(path), os.path.getsize(path) if os.path.exists(path) else None


def _remote_glob(store: RemoteStore, pattern: str, lakes: Lakes) -> Iterator[_Match]:
    """Not fsspec's, which passes over any folder that it fails to list."""

    def within(folder: str, first: str, *rest: str) -> Iterator[_Match]:
        if first == "**" and rest:
            yield from within(folder, *rest)
        for name, info in lakes.entries(store, folder).items():
            path, is_folder = info["name"].rstrip("/"), info["type"] == "directory"
            if fnmatch.fnmatchcase(name, first) and not rest:
                yield path, is_folder, info["size"]
            elif fnmatch.fnmatchcase(name, first) and is_folder and path != folder:
                yield from within(path, *[first] * (first == "**"), *rest)

    root = re.split(r"[^/]*[*?[]", pattern)[0]
    return within(root.rstrip("/") or root, *filter(None, pattern.removeprefix(root).split("/")))


def _is_data(parts: tuple[str, ...]) -> bool:
    hidden = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in parts)
    return bool(parts) and not hidden and not _NOT_DATA.fullmatch(parts[-1])


def _kind(store: RemoteStore | None, path: str) -> str | None:
    """A "file", a "directory", some "other" thing, or None if nothing is there."""
    if store:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return "directory" if store.info(path)["type"] == "directory" else "file"
    elif os.path.exists(path):
        return "file" if os.path.isfile(path) else "directory" if os.path.isdir(path) else "other"
    return None


def _status(info: Info) -> Status:
    return Status(info["size"], str(next((info[key] for key in _STAMPS if key in info), "")), 0)


def _local_status(path: str) -> Status:
    status = os.stat(path)
    return Status(status.st_size, str(status.st_mtime_ns), status.st_ino)


def natural_order(path: str) -> tuple[list[Any], str]:
    """day_2 comes before day_10."""
    runs = re.split(r"([0-9]+)", path)
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], path
