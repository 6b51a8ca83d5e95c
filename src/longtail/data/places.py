"""From what a user names (files, folders, globs, URLs) to a list of files."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from longtail.errors import InvalidValueError, LongtailError
from longtail.files import PathLike, locate, opened, reporting
from longtail.urls import redacted

_NOT_DATA = re.compile(
    r"(readme|license|licence|manifest)(\..*)?|~\$.*|.*~"
    r"|.*\.(crc|md5|sha1|sha256|md|tmp|temp|part|partial|inprogress|lock|toml|ya?ml|py|ipynb)",
    re.IGNORECASE,
)
_TABLE_LOGS = ("_delta_log", ".hoodie")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Place(NamedTuple):
    """A file, and the folder or pattern that it was found by (or else itself)."""

    path: str
    root: str

    @property
    def partitions(self) -> dict[str, str]:
        """The columns that Hive keeps in folder names, as in `day=3/part-0.parquet`."""
        return partitions_of(self.path.rpartition("/")[0])


@contextlib.contextmanager
def opened_data(path: str) -> Iterator[IO[bytes]]:
    """An open file. Whatever its file system raises, in any library's terms, names the file."""
    with reporting("read", path):
        try:
            with opened(path) as file:
                yield file
        except Exception as error:
            if "://" not in path or isinstance(error, LongtailError | OSError):
                raise
            raise OSError(f"{type(error).__name__}: {error}") from error


def partitions_of(folder: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in redacted(folder).split("/"))
    named = ((key, value) for key, equals, value in pairs if key and equals)
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in named}


def expand(given: PathLike) -> list[Place]:
    """The files that one path, folder, pattern or URL stands for. There is at least one."""
    system, inner = locate(given)
    name = os.fspath(given) if system else inner
    with reporting("list", name):
        if _is_file(system, inner):
            return [Place(name, name.rpartition("/")[0])]
        if _is_folder(system, inner):
            found, root, what = data_files(name), name, "has no data files"
        elif glob.has_magic(inner):
            root = re.split(r"[^/]*[*?[]", name)[0]
            found, what = _matches(system, inner), "matches no data files"
        elif not system and os.path.exists(inner):
            raise InvalidValueError(f"{name} is a pipe or a device; save the data to a file")
        else:
            found, root, what = [], name, "does not exist"
    if not found:
        secret = "" if redacted(name) == name else ", and that its password or signature is valid"
        raise InvalidValueError(f"{name} {what}; check the path{secret}")
    return [Place(path, root) for path in found]


def data_files(folder: PathLike) -> list[str]:
    """The files at any depth, with numbers in order, but not the hidden, empty or unfinished."""
    system, inner = locate(folder)
    if system:
        system.invalidate_cache(inner)
        listing = system.find(inner, detail=True)
        sizes = {path: entry.get("size") for path, entry in listing.items()}
    else:
        walk = os.walk(inner, onerror=_raise, followlinks=True)
        paths = (os.path.join(parent, name) for parent, _, names in walk for name in names)
        sizes = {path: _size(path) for path in paths}
    # Split by hand, since a followed folder is listed all the time and pathlib is slow.
    parts = {path: tuple(filter(None, path.removeprefix(inner).split("/"))) for path in sizes}
    _check_is_no_table(os.fspath(folder), (part for each in parts.values() for part in each))
    kept = [path for path, size in sizes.items() if size != 0 and _is_data(parts[path])]
    return sorted((_full(system, path) for path in kept), key=_natural)


def _matches(system: Any, pattern: str) -> list[str]:
    found: list[str] = []
    named = PurePosixPath(pattern).parts[:-1]
    for path in system.glob(pattern) if system else glob.glob(pattern, recursive=True):
        *folders, name = PurePosixPath(path).parts
        matched = (*(folder for folder in folders if folder not in named), name)
        _check_is_no_table(pattern, matched)
        if not _is_data(matched):
            continue
        if _is_folder(system, path):
            found += data_files(_full(system, path))
        elif (system.size(path) if system else _size(path)) != 0:
            found.append(_full(system, path))
    return sorted(set(found), key=_natural)


def _check_is_no_table(place: str, names: Iterable[str]) -> None:
    if any(name in _TABLE_LOGS for name in names):
        raise InvalidValueError(
            f"{place} is a Delta or Hudi table, whose files include deleted rows; export it as "
            "plain Parquet"
        )


def _is_data(parts: tuple[str, ...]) -> bool:
    hidden = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in parts)
    return bool(parts) and not hidden and not _NOT_DATA.fullmatch(parts[-1])


def _is_file(system: Any, path: str) -> bool:
    return bool(system.isfile(path) if system else os.path.isfile(path))


def _is_folder(system: Any, path: str) -> bool:
    return bool(system.isdir(path) if system else os.path.isdir(path))


def _size(path: str) -> int | None:
    """None for a broken link, which is then reported when it is opened."""
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return None if os.path.lexists(path) else 0


def _full(system: Any, path: str) -> str:
    return str(system.unstrip_protocol(path)) if system else path


def _natural(path: str) -> tuple[list[Any], str]:
    """day_2 comes before day_10."""
    runs = re.split(r"([0-9]+)", path)
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], path


def _raise(error: OSError) -> None:
    raise error
