"""A bundle's folder: its manifests, and checked reading of its files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Self

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from longtail.bundle import parts
from longtail.bundle.layout import Layout
from longtail.bundle.rows import Rows, TableShape
from longtail.checkpoint.directory import Versions
from longtail.checkpoint.manifest import BadVersionError, File, Parent, Stamp
from longtail.checkpoint.parts import overlapped
from longtail.errors import CheckpointError, InvalidValueError
from longtail.files import PathLike
from longtail.settings import Settings
from longtail.table import checks

LAYOUT = "layout.json"
BUNDLE_HINT = "name the --out of an `export`, or the --publish of a `train`"

_PINNED = re.compile(r"(.+)@([0-9]{1,18})", re.DOTALL)


class Shortcut(Settings):
    """A full version's rows once more, as a delta, for a server that has `parent` already."""

    parent: Parent
    rows: list[File]


class Origin(BaseModel):
    """Where a version came from.

    Attributes:
        by: `export`, `train`, `rollback` or `release`.
        same_as: for the last two, the version whose model it is.
        run: for `train`, a name for the run.
        auc: by label, the model's on rows that it had not learned.
        ndcg: by the item's column, a next-item model's NDCG@10 on such events.
        rows: about how many different rows the model has learned, if that is known.
        interim: whether a run with epochs published it on the way to its final model.
    """

    by: str = "export"
    same_as: int | None = None
    run: str | None = None
    step: int | None = None
    auc: dict[str, float] = {}
    ndcg: dict[str, float] = {}
    rows: int | None = None
    interim: bool = False


class BundleManifest(Stamp):
    """The manifest of a bundle's version. A full version has a layout, and a delta a parent."""

    layout: File | None
    networks: list[File]
    rows: list[File]
    shortcut: Shortcut | None = None
    origin: Origin = Origin()

    @field_validator("created")
    @classmethod
    def _is_a_time(cls, created: str) -> str:
        datetime.fromisoformat(created)
        return created

    @model_validator(mode="after")
    def _is_full_or_delta(self) -> Self:
        if (self.layout is None) == (self.parent is None):
            raise ValueError("a version has either a layout or a parent")
        if self.parent and self.parent.version >= self.version:
            raise ValueError("a version's parent comes before it")
        return self

    @property
    def parts(self) -> list[File]:
        return [*self.rows, *([self.layout] if self.layout else [])]

    @property
    def time(self) -> float:
        """`created`, in seconds since 1970."""
        return datetime.fromisoformat(self.created).timestamp()

    @property
    def size(self) -> int:
        """The bytes of its files."""
        again = self.shortcut.rows if self.shortcut else []
        return sum(file.size for file in (*self.parts, *self.networks, *again))


class Bundle(Versions[BundleManifest]):
    kind, marker, noun = BundleManifest, "bundle.json", "bundle"
    file_names = r"layout\.json|network\d+\.onnx|(network|rows|changes)\d+\.arrow"

    def manifests(self) -> dict[int, BundleManifest]:
        """Returns the manifests that can be read, by version and in order."""
        found = {}
        for version in self.folders():
            with suppress(BadVersionError):
                found[version] = self.manifest(version)
        return found

    def newest(self) -> BundleManifest | None:
        """Returns the newest manifest that can be read."""
        for version in reversed(self.folders()):
            with suppress(BadVersionError):
                return self.manifest(version)
        return None

    def rollback(self) -> BundleManifest | None:
        """Returns the rollback that keeps trainers out, if one does."""
        newest = self.newest()
        return newest if newest and newest.origin.by == "rollback" else None

    def checked(self, version: int) -> int:
        """Returns a user's version number, or raises unless the bundle has that version."""
        versions = self.versions()
        if (number := checks.integer("version", version, 1)) not in versions:
            held = f"it has {versions[0]} to {versions[-1]}" if versions else "nor any other"
            gaps = versions and len(versions) <= versions[-1] - versions[0]
            more = ", with gaps that `longtail versions` shows" if gaps else ""
            raise CheckpointError(f"{self} has no version {version}; {held}{more}")
        return number

    def layout(self, full: BundleManifest) -> Layout:
        assert full.layout
        try:
            return Layout.model_validate_json(self.read(full.version, full.layout).tobytes())
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadVersionError(
                f"{self.where(full.version, full.layout.name)} is damaged or from a newer "
                f"Longtail: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            ) from None

    def rows(
        self, version: int, files: Sequence[File], shapes: Sequence[TableShape]
    ) -> Iterator[Rows]:
        """Reads rows in the order in which to apply them, with a few files in memory at a time."""
        reads = [partial(self.read, version, file) for file in files]
        contents = overlapped(reads) if len(reads) > 1 else (read() for read in reads)
        for file, data in zip(files, contents, strict=True):
            yield from parts.decode(data, shapes, self.where(version, file.name))


def is_bundle(path: PathLike) -> bool:
    """Whether the path names a bundle, with or without `@VERSION`."""
    return _is_bundle(Bundle(split_version(path)[0]))


def split_version(path: PathLike) -> tuple[PathLike, int | None]:
    """Splits `BUNDLE@VERSION` into its parts, unless the whole of it names a folder."""
    match = _PINNED.fullmatch(os.fspath(path))
    if match and not Bundle(path).folder.exists("") and _is_bundle(Bundle(match[1])):
        return match[1], int(match[2])
    return path, None


def existing(path: PathLike, version: int | None = None) -> tuple[Bundle, int | None]:
    """Opens the bundle `BUNDLE[@VERSION]`, and returns it with that version, or `version`."""
    folder, pinned = split_version(path)
    if not _is_bundle(bundle := Bundle(folder)):
        why = "" if bundle.folder.exists("") else ": it does not exist"
        raise CheckpointError(f"{bundle} is not a bundle{why}; {BUNDLE_HINT}")
    if None not in (pinned, version) and pinned != version:
        raise InvalidValueError(f"both version {pinned} and {version} are named; name one")
    return bundle, version if pinned is None else pinned


def _is_bundle(bundle: Bundle) -> bool:
    if bundle.folder.exists(bundle.marker):
        return True
    try:
        folders = bundle.folders()
    except OSError:
        return False
    return any(bundle.folder.exists(f"v{version:08d}/{LAYOUT}") for version in folders)
