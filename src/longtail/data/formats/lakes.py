"""Refuses the files of Delta, Hudi and Iceberg tables, which hold deleted and replaced rows too."""

import contextlib
import os
import re
from collections.abc import Iterable

from longtail.errors import InvalidValueError
from longtail.stores import Info, RemoteStore

# The folder that tells each format, and how Python gets the table's live rows.
_FORMATS = {
    "_delta_log": ("a Delta", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    ".hoodie": ("a Hudi", "a snapshot query"),
    "metadata": ("an Iceberg", "pyiceberg's table.scan().to_arrow()"),
}
_ICEBERG_FILE = r"(v\d+|\d+-[-0-9a-f]+)(\.gz)?\.metadata\.json(\.gz)?"
_LOG = re.compile(rf"(?:^|/)(?:(_delta_log|\.hoodie)/|(metadata)/{_ICEBERG_FILE}$)")


def refuse_within(store: RemoteStore | None, paths: Iterable[str]) -> None:
    """Raise if any of the files is of a table's log."""
    for path in paths:
        if found := _LOG.search(path):
            raise _refusal(store, path[: found.start()], found[1] or found[2])


class Lakes:
    """Looks for tables above the data, and at each folder only once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._listed: dict[str, dict[str, Info]] = {}

    def refuse_around(self, store: RemoteStore | None, folder: str) -> None:
        """Raise if the folder is a table, or is in one."""
        folder = folder.rstrip("/") if store else os.path.realpath(folder)
        while not (store and store.is_web) and (key := _url(store, folder)) not in self._seen:
            self._seen.add(key)
            for log in _FORMATS:
                if self._has_log(store, folder, log):
                    raise _refusal(store, folder, log)
            folder = os.path.dirname(folder) or folder

    def entries(self, store: RemoteStore, folder: str) -> dict[str, Info]:
        """Lists a remote folder, which then needs no more requests to tell if it is a table."""
        if (url := store.url(folder)) not in self._listed:
            self._listed[url] = {}
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._listed[url] = store.entries(folder)
        return self._listed[url]

    def _has_log(self, store: RemoteStore | None, folder: str, log: str) -> bool:
        path = f"{folder.rstrip('/')}/{log}"
        if store:
            listed = self._listed.get(store.url(folder))
            there = store.exists(path) if listed is None else log in listed
        else:
            there = os.path.isdir(path) and os.access(path, os.R_OK)
        if not there or log != "metadata":
            return there
        names = self.entries(store, path) if store else os.listdir(path)
        return any(re.fullmatch(_ICEBERG_FILE, name) for name in names)


def _url(store: RemoteStore | None, path: str) -> str:
    return store.url(path) if store else path


def _refusal(store: RemoteStore | None, table: str, log: str) -> InvalidValueError:
    kind, way = _FORMATS[log]
    return InvalidValueError(
        f"{_url(store, table)} is {kind} table, whose files include deleted rows; export it as "
        f"plain Parquet, or give lt.train the rows of {way}"
    )
