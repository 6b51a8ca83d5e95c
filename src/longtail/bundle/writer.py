"""Adds full versions and deltas to a bundle, and decides which old ones are deleted."""

import itertools
import math
import shlex
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from longtail.bundle import parts
from longtail.bundle.directory import (
    LAYOUT,
    Bundle,
    BundleManifest,
    Origin,
    Shortcut,
    is_bundle,
    split_version,
)
from longtail.bundle.layout import Layout
from longtail.bundle.rows import Rows
from longtail.checkpoint.manifest import BadVersionError, File, Parent
from longtail.checkpoint.parts import overlapped
from longtail.errors import CheckpointError, InvalidValueError, StateError
from longtail.files import PathLike
from longtail.outputs import check_output

# The length of a period in seconds, and how many of the latest such periods keep a version.
PERIODS = ((600, 6), (3600, 24), (86_400, 7))
RESTARTS = 6
MOST_COPIES, LEAST_BYTES = 10, 2 << 30

Manifests = Mapping[int, BundleManifest]
MAX_DELTAS = 512
SMALL_BYTES = 256 << 20  # A chain this small is quick to load, whatever its base.
_LOCK_SECONDS = 60.0
_LIVE_LOCK_SECONDS = 2.0  # Training waits meanwhile, and whoever holds it longer is taking over.

_Stamp = partial[BundleManifest]


def needless(manifests: Manifests) -> list[int]:
    """Lists the versions to delete, children first.

    Exports stay, and so do the last two chains. Of the others, one stays from each period and from
    before each of the latest restarts, as long as they take no more than `MOST_COPIES` full
    versions do, or `LEAST_BYTES`.
    """
    full = sorted(number for number, each in manifests.items() if each.parent is None)
    if len(full) < 3:
        return []
    stay = (n for n, each in manifests.items() if n >= full[-2] or each.origin.by == "export")
    kept = _with_ancestors(stay, manifests)
    older = [manifests[number] for number in sorted(manifests) if number < full[-2]]
    chosen = _by_age(older) | _before_restarts([*older, manifests[full[-2]]])
    budget, now = max(MOST_COPIES * manifests[full[-1]].size, LEAST_BYTES), manifests[full[-1]].time
    aged = [manifests[number] for number in sorted(chosen - kept)]
    while True:
        extra = _with_ancestors((each.version for each in aged), manifests) - kept
        if sum(manifests[number].size for number in extra) <= budget:
            return sorted(manifests.keys() - kept - extra, reverse=True)
        del aged[_least_missed([now - each.time for each in aged])]


def _with_ancestors(numbers: Iterable[int], manifests: Manifests) -> set[int]:
    found = set(numbers)
    for number in sorted(manifests, reverse=True):
        if number in found and (parent := manifests[number].parent):
            found.add(parent.version)
    return found & manifests.keys()


def _by_age(older: list[BundleManifest]) -> set[int]:
    """Picks each period's first full version, or else its first."""
    chosen = set()
    for seconds, count in PERIODS:
        firsts: dict[float, int] = {}
        for each in sorted(older, key=lambda each: each.parent is not None):
            firsts.setdefault(each.time // seconds, each.version)
        chosen |= {firsts[period] for period in sorted(firsts)[-count:]}
    return chosen


def _before_restarts(older: list[BundleManifest]) -> set[int]:
    """Picks each process's last version, since a restart is a first answer to a fault."""
    last = {
        each.origin.step: each.version
        for each, following in itertools.pairwise(older)
        if not following.parent and not following.shortcut
    }
    return set(sorted(last.values())[-RESTARTS:])


def _least_missed(ages: list[float]) -> int:
    """Finds the position of the age whose neighbours are closest by ratio. The ends go last."""
    logs = [math.log(max(age, 1)) for age in ages]
    return min(range(1, len(ages) - 1), key=lambda i: logs[i - 1] - logs[i + 1], default=0)


class SupersededError(StateError):
    """Another writer has added a version since this one last did."""


class RolledBackError(StateError):
    """A rollback keeps trainers from publishing."""


class Writer:
    """Writes one model's versions. A trainer's also deletes those that have become needless."""

    def __init__(self, path: PathLike) -> None:
        check_output(path)
        if split_version(path)[1] is not None:
            raise InvalidValueError(f"{path} is one version of a bundle; name the bundle itself")
        self.bundle = Bundle(path)
        self._chain: list[BundleManifest] = []  # Oldest first.
        try:
            others = [name for name in self.bundle.folder.names() if not name.startswith(".")]
        except NotADirectoryError:
            others = [str(path)]
        if others and not is_bundle(path):
            raise InvalidValueError(
                f"{self.bundle} exists and is not a bundle; choose a new folder, or a bundle"
            )

    def check_turn(self) -> None:
        """Raises if a trainer must not add a version, since a person or another run has."""
        newest = self.bundle.newest()  # A damaged or foreign version displaces nothing.
        if newest and newest.origin.by == "rollback":
            raise RolledBackError(
                f"{self.bundle} is rolled back to version {newest.origin.same_as}, so nothing is "
                f"published until `longtail rollback {shlex.quote(str(self.bundle))} --release`"
            )
        if newest and newest.origin.same_as:
            self._chain = []
        self._check_not_superseded(newest)

    def write(
        self,
        layout: Layout,
        networks: Sequence[bytes],
        rows: Callable[[], Iterable[Rows]],
        changes: Callable[[], Iterable[Rows]] | None = None,
        origin: Origin | None = None,
    ) -> BundleManifest:
        """Adds a version. If that fails, the bundle is as it was.

        Args:
            rows: Gives all the rows.
            changes: Gives what has changed since this writer's last version, if that is known.
        """
        with self.only_writer():
            if live := origin is not None and origin.by == "train":
                self.check_turn()
            else:
                self._check_not_superseded(self.bundle.newest())
            with self._adding(networks, layout, origin or Origin()) as (version, stamp):
                manifest = self._write(version, stamp, layout, rows, changes)
                self.bundle.finish(manifest)
            self._chain = [*(self._chain if manifest.parent else ()), manifest]
            if live and manifest.parent is None:
                self._prune()
        return manifest

    def repeat(self, target: BundleManifest, origin: Origin) -> BundleManifest:
        """Adds a version that is the same model as `target`. Call it as the only writer."""
        networks = [self.bundle.read(target.version, file).tobytes() for file in target.networks]
        layout = self.bundle.layout(self.bundle.chain(target.version)[-1])
        with self._adding(networks, layout, origin) as (_, stamp):
            self.bundle.finish(manifest := stamp(parent=Parent.of(target), layout=None, rows=[]))
        return manifest

    @contextmanager
    def _adding(
        self, networks: Sequence[bytes], layout: Layout, origin: Origin
    ) -> Iterator[tuple[int, _Stamp]]:
        """Starts a version, and gives its number and what makes its manifest."""
        run, version = self.bundle.begin()
        suffixes = ["onnx" if one.kind == "onnx" else "arrow" for one in layout.networks]
        try:
            names = (f"network{i}.{suffix}" for i, suffix in enumerate(suffixes))
            stamp = partial(
                BundleManifest,
                run=run,
                version=version,
                id=uuid.uuid4().hex,
                created=datetime.now(UTC).isoformat(timespec="milliseconds"),
                networks=list(map(partial(self.bundle.write, version), names, networks)),
                origin=origin,
            )
            yield version, stamp
        except BaseException:
            with suppress(OSError):  # The next version clears away what is left.
                self.bundle.remove(version)
            raise

    def _write(
        self,
        version: int,
        stamp: _Stamp,
        layout: Layout,
        rows: Callable[[], Iterable[Rows]],
        changes: Callable[[], Iterable[Rows]] | None,
    ) -> BundleManifest:
        write = partial(self.bundle.write, version)
        shortcut = None
        if changes and self._chain:
            parent = Parent.of(self._chain[-1])
            changed = self._write_rows(version, "changes", changes())
            if self._takes_a_delta(stamp.keywords["run"]):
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
        """Whether the next version may be a delta.

        Not once loading the deltas would take longer than their base, nor if one is gone. The last
        one is read back too, so that damage to it holds servers up for one version only.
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
        """Adds the replaced model's columns to `ignored`, so clients may go on sending them."""
        for version in reversed(self.bundle.versions()):
            with suppress(BadVersionError):
                if (manifest := self.bundle.manifest(version)).layout:
                    old = self.bundle.layout(manifest)
                    known = {*layout.ignored, *old.ignored, *old.spec.columns}
                    ignored = tuple(sorted(known - set(layout.spec.columns)))
                    return layout.model_copy(update={"ignored": ignored})
        return layout

    def _check_not_superseded(self, theirs: BundleManifest | None) -> None:
        """Raises if another run has published since this writer did."""
        # Versions are known by their ids, since numbers start again in an emptied folder.
        if not self._chain or not theirs or theirs.id == (mine := self._chain[-1]).id:
            return
        if self.bundle.unconfirmed and theirs.id == self.bundle.unconfirmed.id:
            return
        if theirs.version > mine.version or theirs.time > mine.time:
            raise SupersededError(
                f"another run has published version {theirs.version} of {self.bundle}"
            )

    def _prune(self) -> None:
        with suppress(OSError):  # The version stands, and the next full one tries again.
            for version in needless(self.bundle.manifests()):
                with suppress(CheckpointError):  # It holds somebody's own file.
                    self.bundle.remove(version)

    @contextmanager
    def only_writer(self) -> Iterator[None]:
        """Waits for the bundle's lock, which a live trainer holds for part of every second."""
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
