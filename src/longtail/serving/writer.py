"""Adds versions to a bundle: a full one, and then deltas for as long as they are worth it."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from longtail.checkpoint.manifest import BadVersionError, File, Parent
from longtail.checkpoint.parts import overlapped
from longtail.errors import CheckpointError, InvalidValueError, StateError
from longtail.files import PathLike
from longtail.outputs import check_output
from longtail.serving import parts
from longtail.serving.bundle import LAYOUT, Bundle, BundleManifest, Shortcut, is_bundle
from longtail.serving.layout import Layout
from longtail.serving.rows import Rows

MAX_DELTAS = 512
SMALL_BYTES = 256 << 20  # A chain this small is quick to load, whatever its base.
_LOCK_SECONDS = 60.0
_LIVE_LOCK_SECONDS = 2.0  # Training waits meanwhile, and whoever holds it longer is taking over.


class SupersededError(StateError):
    """Another writer has added a version since this one last did."""


class Writer:
    """Writes one model's versions. It deletes only its own, and keeps its last two chains."""

    def __init__(self, path: PathLike) -> None:
        check_output(path)
        self.bundle = Bundle(path)
        self._chain: list[BundleManifest] = []  # Oldest first.
        self._earlier: list[list[BundleManifest]] = []
        try:
            others = [name for name in self.bundle.folder.names() if not name.startswith(".")]
        except NotADirectoryError:
            others = [str(path)]
        if others and not is_bundle(path):
            raise InvalidValueError(
                f"{self.bundle} exists and is not a bundle; choose a new folder, or a bundle"
            )

    def write(
        self,
        layout: Layout,
        networks: Sequence[bytes],
        rows: Callable[[], Iterable[Rows]],
        changes: Callable[[], Iterable[Rows]] | None = None,
    ) -> BundleManifest:
        """Adds a version. If that fails, the bundle is as it was.

        Args:
            rows: Gives all the rows.
            changes: Gives what has changed since this writer's last version, if that is known.
        """
        with self._only_writer():
            run, version = self.bundle.begin()
            try:
                self._check_not_superseded(version - 1)
                manifest = self._write(run, version, layout, networks, rows, changes)
                self.bundle.finish(manifest)
            except BaseException:
                with suppress(OSError):  # The next version clears away what is left.
                    self.bundle.remove(version)
                raise
            self._note(manifest)
        return manifest

    def _write(
        self,
        run: str,
        version: int,
        layout: Layout,
        networks: Sequence[bytes],
        rows: Callable[[], Iterable[Rows]],
        changes: Callable[[], Iterable[Rows]] | None,
    ) -> BundleManifest:
        write = partial(self.bundle.write, version)
        suffixes = ["onnx" if one.kind == "onnx" else "arrow" for one in layout.networks]
        stamp = partial(
            BundleManifest,
            run=run,
            version=version,
            id=uuid.uuid4().hex,
            created=datetime.now(UTC).isoformat(timespec="milliseconds"),
            networks=[write(f"network{i}.{suffixes[i]}", one) for i, one in enumerate(networks)],
        )
        shortcut = None
        if changes and self._chain:
            parent = Parent.of(self._chain[-1])
            changed = self._write_rows(version, "changes", changes())
            if self._takes_a_delta(run):
                return stamp(parent=parent, layout=None, rows=changed)
            shortcut = Shortcut(parent=parent, rows=changed)
        described = self._inheriting(layout).model_dump_json(indent=1).encode()
        every = self._write_rows(version, "rows", rows())
        return stamp(parent=None, layout=write(LAYOUT, described), rows=every, shortcut=shortcut)

    def _write_rows(self, version: int, stem: str, rows: Iterable[Rows]) -> list[File]:
        files = enumerate(parts.encode(rows))
        write = self.bundle.write
        return list(overlapped(partial(write, version, f"{stem}{i}.arrow", f) for i, f in files))

    def _takes_a_delta(self, run: str) -> bool:
        """Not once loading the deltas would take longer than their base, nor if one is gone.

        The last one is read back too, so that damage to it holds servers up for one version only.
        """
        base, *deltas = self._chain
        heavy = sum(delta.size for delta in deltas) > max(base.size, SMALL_BYTES)
        if heavy or len(deltas) >= MAX_DELTAS or base.run != run:
            return False
        present = {one.version for one in self._chain} <= set(self.bundle.folders())
        try:
            for file in deltas[-1].rows if deltas else ():
                self.bundle.read(deltas[-1].version, file)
        except BadVersionError:
            return False
        return present and self.bundle.holds([self._chain[-1], base])

    def _inheriting(self, layout: Layout) -> Layout:
        """Clients may go on sending the columns of the model that this one replaces."""
        for version in reversed(self.bundle.versions()):
            with suppress(BadVersionError):
                if (manifest := self.bundle.manifest(version)).layout:
                    old = self.bundle.layout(manifest)
                    known = {*layout.ignored, *old.ignored, *old.spec.columns}
                    ignored = tuple(sorted(known - set(layout.spec.columns)))
                    return layout.model_copy(update={"ignored": ignored})
        return layout

    def _check_not_superseded(self, newest: int) -> None:
        """Versions are known by their ids, since numbers start again in an emptied folder."""
        if not self._chain or not newest:
            return
        with suppress(BadVersionError):  # A damaged or foreign version displaces nothing.
            theirs, mine = self.bundle.manifest(newest), self._chain[-1]
            if theirs.id != mine.id and (newest > mine.version or theirs.time > mine.time):
                raise SupersededError(
                    f"another run has published version {newest} of {self.bundle}"
                )

    def _note(self, manifest: BundleManifest) -> None:
        if manifest.parent is None and self._chain:
            self._earlier, self._chain = [*self._earlier, self._chain], []
        self._chain.append(manifest)
        with suppress(OSError):  # The version stands, and the next one tries again.
            while len(self._earlier) > 1:
                for old in reversed(self._earlier[0]):  # Children first.
                    with suppress(CheckpointError):  # It is gone, or holds somebody's own file.
                        if self.bundle.manifest(old.version).id == old.id:
                            self.bundle.remove(old.version)
                del self._earlier[0]

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        """Waits its turn, since a live trainer holds the lock for part of every second."""
        deadline = time.monotonic() + (_LIVE_LOCK_SECONDS if self._chain else _LOCK_SECONDS)
        with ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(self.bundle.writing())
                    break
                except StateError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)
            yield
