"""A checkpoint directory: which versions it has, and checked access to their files."""

import json
import re
import uuid
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from longtail.checkpoint import manifest as manifests
from longtail.checkpoint.files import open_folder
from longtail.checkpoint.manifest import (
    AnyStamp,
    BadVersionError,
    File,
    ForeignVersionError,
    Manifest,
    checksum,
)
from longtail.errors import CheckpointError, LongtailWarning
from longtail.files import PathLike, reporting

_MANIFEST = "manifest.json"
_VERSION = re.compile(r"v([0-9]{8}|[1-9][0-9]{8,})")
# Besides a version's parts: its manifest, a draft of that, and what NFS and file browsers leave.
_ALSO_OURS = r"manifest\.json|\.manifest\.json\.\w+\.tmp|\.nfs[0-9a-f]+|\.DS_Store"

_damaged: set[str] = set()  # The ids of versions found damaged, on which no delta may build.


def _name(version: int, file: str = "") -> str:
    return f"v{version:08d}/{file}".rstrip("/")


class Versions(Generic[AnyStamp]):
    """A folder of numbered versions. One that has no manifest yet is an unfinished save."""

    kind: type[AnyStamp]
    marker: str  # The file that holds the directory's id.
    file_names: str  # A pattern for its parts' names. A folder with any other is never deleted.
    noun: str
    waits = False  # Whether a store's outage is waited out, or raised for the caller to try again.

    def __init__(self, path: PathLike) -> None:
        self.folder = open_folder(path, waits=self.waits)
        self.unconfirmed: AnyStamp | None = None  # Its write failed, but may have got there.

    def __str__(self) -> str:
        return self.folder.where()

    def where(self, version: int, file: str = "") -> str:
        return self.folder.where(_name(version, file))

    def folders(self) -> list[int]:
        """Lists the version numbers in use, ascending, finished or not."""
        with self._reporting("list"):
            matches = map(_VERSION.fullmatch, self.folder.names())
        return sorted(int(match[1]) for match in matches if match)

    def is_finished(self, version: int) -> bool:
        with self._reporting("list"):
            return self.folder.exists(_name(version, _MANIFEST))

    def is_one_version(self) -> bool:
        """Whether the path names a version's own folder, by mistake."""
        with self._reporting("list"):
            return self.folder.exists(_MANIFEST)

    def versions(self) -> list[int]:
        return [version for version in self.folders() if self.is_finished(version)]

    def latest(self) -> int:
        """The highest finished version, or 0."""
        return next(filter(self.is_finished, reversed(self.folders())), 0)

    def run(self) -> str | None:
        """Reads the id that the versions share. None if only versions were copied here."""
        with self._reporting("read"):
            try:
                marker = json.loads(self.folder.read(self.marker).tobytes())
                return marker["run"] if marker["checksum"] == _run_checksum(marker["run"]) else None
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return None

    def manifest(self, version: int) -> AnyStamp:
        where = self.where(version, _MANIFEST)
        manifest = manifests.decode(self._read(version, _MANIFEST).tobytes(), where, self.kind)
        if manifest.version != version:
            raise BadVersionError(
                f"{where} is version {manifest.version}'s; rename its folder back"
            )
        if self.run() not in (None, manifest.run):
            raise ForeignVersionError(
                f"{where} is from another run; move it to a directory of its own"
            )
        return manifest

    def chain(self, version: int) -> tuple[AnyStamp, ...]:
        """Reads the version's manifest and its ancestors', newest first."""
        chain = [self.manifest(version)]
        while parent := chain[-1].parent:
            child = f"version {chain[-1].version} is a delta on version {parent.version}, but"
            try:
                chain.append(self.manifest(parent.version))
            except BadVersionError as error:
                raise BadVersionError(f"{child} {error}") from None
            if chain[-1].id != parent.id or parent.version >= chain[-2].version:
                raise BadVersionError(f"{child} {self.where(parent.version)} is not the same save")
        return tuple(chain)

    def holds(self, chain: Sequence[AnyStamp]) -> bool:
        """Whether these versions are still here, with files of the right sizes."""
        if any(manifest.id in _damaged for manifest in chain):
            return False
        try:
            for manifest in chain:
                sizes = self.folder.sizes(_name(manifest.version))
                files = manifest.parts
                if _MANIFEST not in sizes or any(sizes.get(f.name) != f.size for f in files):
                    return False
            return self.manifest(chain[0].version).id == chain[0].id
        except (FileNotFoundError, BadVersionError):
            return False

    def read(self, version: int, file: File) -> NDArray[np.uint8]:
        """Reads a file, and raises unless its size and checksum are as they were written."""
        data = self._read(version, file.name, file.size)
        if checksum(data) != file.xxh64:
            where = self.where(version, file.name)
            raise BadVersionError(f"{where} is damaged: its checksum does not match")
        return data

    def _read(self, version: int, file: str, size: int | None = None) -> NDArray[np.uint8]:
        name, where = _name(version, file), self.where(version, file)
        with self._reporting("read"):
            try:
                if size is not None and (found := self.folder.size(name)) != size:
                    raise BadVersionError(f"{where} is damaged: it has {found} bytes, not {size}")
                return self.folder.read(name)
            except (FileNotFoundError, NotADirectoryError):
                raise BadVersionError(f"{where} is missing") from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this the directory's only writer."""
        with self._reporting("write to"):
            self.folder.make()
            with self.folder.locked():
                yield

    def begin(self) -> tuple[str, int]:
        """Clears unfinished saves away and starts a version. Returns the run and its number."""
        if (failed := self.unconfirmed) and self.latest() == failed.version:
            with suppress(BadVersionError):
                if self.manifest(failed.version).id == failed.id:
                    self.remove(failed.version)
        self.unconfirmed = None
        versions = self.versions()
        latest = max(versions, default=0)
        for unfinished in self.folders():
            if unfinished > latest:
                self.remove(unfinished)
        run = self.run() or self._mark(versions)
        self.folder.make(_name(latest + 1))
        return run, latest + 1

    def _mark(self, versions: list[int]) -> str:
        run = uuid.uuid4().hex
        for version in versions:
            try:
                run = self.manifest(version).run
            except BadVersionError:
                continue
        marker = {"format": manifests.FORMAT, "run": run, "checksum": _run_checksum(run)}
        self.folder.publish(self.marker, json.dumps(marker).encode())
        return run

    def write(self, version: int, name: str, data: Any) -> File:
        self.folder.write(_name(version, name), [data])
        return File(name=name, size=len(data), xxh64=checksum(data))

    def finish(self, manifest: AnyStamp) -> None:
        self.unconfirmed = manifest
        self.folder.publish(_name(manifest.version, _MANIFEST), manifests.encode(manifest))
        self.unconfirmed = None

    def remove(self, version: int) -> None:
        """Deletes a version, manifest first, so that a crash leaves none that only seems whole."""
        self._check_is_ours(version)
        self.folder.remove(_name(version, _MANIFEST))
        self.folder.remove(_name(version))

    def _check_is_ours(self, version: int) -> None:
        try:
            names = self.folder.names(_name(version))
        except NotADirectoryError:
            names = [_name(version)]
        for name in sorted(names):
            if not re.fullmatch(f"{self.file_names}|{_ALSO_OURS}", name):
                raise CheckpointError(
                    f"{self.where(version)} is named like a version to clear away, but Longtail "
                    f"did not write {name!r} and will not delete it; move that elsewhere, or "
                    f"choose another {self.noun}"
                )

    def prune(self, keep: Collection[int], written: int | None = None) -> bool:
        """Deletes every version that is neither in `keep` nor needed by one that is.

        Before a full version goes, the newest kept one must pass its checksums, though the files
        of a version just `written` are not read back. If it fails, this warns and returns False.
        """
        newest = max(keep, default=0)
        if not self.is_finished(newest):
            raise CheckpointError(f"{self} has no version {newest} to keep; nothing was deleted")
        needless = self._needless(keep)
        try:
            if any(is_full or version > newest for version, is_full in needless.items()):
                self._verify(newest, written)
        except BadVersionError as error:
            message = f"no version was deleted, since version {newest} is not whole: {error}"
            warnings.warn(message, LongtailWarning, stacklevel=3)
            return False
        for version in needless:
            self.remove(version)
        return True

    def _needless(self, keep: Collection[int]) -> dict[int, bool]:
        """Finds the versions to delete, and whether each is full."""
        # Children come first, so that no delta is ever orphaned.
        needed, needless = set(keep), {}
        for version in reversed(self.folders()):
            try:
                parent = self.manifest(version).parent
            except BadVersionError as error:
                if version in needed or isinstance(error, ForeignVersionError):
                    break  # It stays, and what it needs is unknown.
                needless[version] = False
                continue
            if version not in needed:
                needless[version] = parent is None
            elif parent:
                needed.add(parent.version)
        return needless

    def _verify(self, version: int, written: int | None) -> None:
        for manifest in self.chain(version):
            if manifest.version == written:
                continue
            own = manifest.own_parts if manifest.version == version else []
            try:
                for file in manifest.parts + own:
                    self.read(manifest.version, file)
            except BadVersionError:
                _damaged.add(manifest.id)
                raise

    def _reporting(self, action: str) -> AbstractContextManager[None]:
        return reporting(action, f"the {self.noun} {self}")


class Directory(Versions[Manifest]):
    kind, marker, noun = Manifest, "longtail.json", "checkpoint directory"
    waits = True
    file_names = r"dense\.safetensors|table\d+-(removed|rows|pending|bloom)\d+\.arrow"

    def manifest(self, version: int) -> Manifest:
        """Reads a manifest. A bundle, which looks much the same, is refused as such."""
        # So it is neither called damaged nor given a version.
        try:
            return super().manifest(version)
        except BadVersionError:
            if not self.folder.exists("bundle.json"):
                raise
        raise CheckpointError(
            f"{self} is a bundle, not a checkpoint directory; open it with lt.Predictor, and keep "
            "checkpoints in a folder of their own"
        )


def _run_checksum(run: object) -> str:
    return checksum(str(run).encode(errors="replace"))


def prune(path: PathLike, keep: Collection[int], written: int | None = None) -> None:
    """Runs `Versions.prune` as the directory's only writer."""
    directory = Directory(path)
    with directory.writing():
        directory.prune(keep, written)
