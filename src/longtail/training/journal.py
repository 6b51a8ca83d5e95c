"""A file that only grows, in a local folder or at a URL."""

import os
from collections.abc import Iterator

from longtail import files
from longtail.checkpoint.files import Folder, RemoteFolder


class Journal:
    """On a disk, what is added shows at once. An object store cannot append: there, `sync` writes.

    Attributes:
        length: its bytes, written or not.
    """

    def __init__(self, folder: Folder, name: str, keep: int = 0) -> None:
        """Goes on from the whole lines among the file's first `keep` bytes, and drops the rest."""
        self._folder, self._name, self._path = folder, name, folder.where(name)
        self._remote = isinstance(folder, RemoteFolder)
        self._held = bytearray()  # All of a remote file.
        self.length = 0
        for line in self._stored_lines() if folder.exists(name) else ():
            if self.length + len(line) > keep or not line.endswith(b"\n"):
                break
            self.length += len(line)
            self._held += line if self._remote else b""
        if self._remote:
            self.sync()
        else:
            with open(self._path, "ab") as file:
                file.truncate(self.length)

    def add(self, data: bytes) -> None:
        """Append."""
        if self._remote:
            self._held += data
        else:
            with open(self._path, "ab") as file:
                file.write(data)
        self.length += len(data)

    def sync(self) -> None:
        """Returns once all that was added is durable."""
        if self._remote:
            self._folder.publish(self._name, bytes(self._held))
        elif os.path.exists(self._path):
            files.sync(self._path)

    def lines(self) -> Iterator[bytes]:
        """From the first."""
        if self._remote:
            return iter(bytes(self._held).splitlines())
        return self._stored_lines() if os.path.exists(self._path) else iter(())

    def _stored_lines(self) -> Iterator[bytes]:
        with files.opened(self._path) as file:
            yield from file
