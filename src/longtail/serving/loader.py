"""Gets from the version that is loaded, if any, to another: wholly, or not at all."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from longtail.bundle.directory import Bundle, BundleManifest
from longtail.bundle.rows import Rows
from longtail.checkpoint.manifest import BadVersionError, File, Parent
from longtail.errors import LongtailError
from longtail.serving.dense.networks import Networks
from longtail.serving.retrieval.shelf import Layers, Shelf
from longtail.serving.routes import Routes
from longtail.serving.stores.base import RowStore, View
from longtail.serving.version import Version

_WARM_ROWS = 2


class _Step(NamedTuple):
    manifest: BundleManifest
    files: Sequence[File]
    shortcut: bool = False


@dataclass(frozen=True)
class _Reread:
    read: Callable[[], Iterator[Rows]]

    def __iter__(self) -> Iterator[Rows]:
        return self.read()


class Loader:
    """Builds versions. It raises a `LongtailError` for one that it cannot.

    Attributes:
        broken: By version, why nothing can be built on it. It is not read again while it is here.
    """

    def __init__(self, bundle: Bundle, store: RowStore, threads: int) -> None:
        self._bundle, self._store, self._threads = bundle, store, threads
        self.broken: dict[int, str] = {}

    def load(self, number: int, current: Version | None) -> Version:
        """`current` itself, if it is that version."""
        steps = self._steps(number, current)
        if current and not steps:
            return current
        if steps[0].manifest.parent:
            return self._build(steps, current)
        if current and self._store.takes_shortcuts and (shortcut := steps[0].manifest.shortcut):
            with suppress(BadVersionError):  # The full version may be whole all the same.
                before = self._steps(shortcut.parent.version, current, shortcut.parent)
                if not before or before[0].manifest.parent:
                    across = _Step(steps[0].manifest, shortcut.rows, shortcut=True)
                    return self._build([*before, across, *steps[1:]], current)
        return self._build(steps, None)

    def _steps(
        self, number: int, current: Version | None, link: Parent | None = None
    ) -> list[_Step]:
        """Oldest first: from `current` if that is an ancestor, or else from a full version."""
        held = current.manifest.id if current else None
        steps: list[_Step] = []
        try:
            while link is None or link.id != held:
                manifest = self._manifest(number, link)
                if manifest.id == held:
                    break
                steps.append(_Step(manifest, manifest.rows))
                if (link := manifest.parent) is None:
                    break
                number = link.version
        except BadVersionError as error:
            self.broken |= {step.manifest.version: str(error) for step in steps}
            raise
        return steps[::-1]

    def _manifest(self, number: int, link: Parent | None) -> BundleManifest:
        if number in self.broken:
            raise BadVersionError(self.broken[number])
        manifest = self._bundle.manifest(number)
        if link and manifest.id != link.id:
            where = self._bundle.where(number)
            raise BadVersionError(f"{where} is not the version that later ones were built on")
        return manifest

    def _build(self, steps: Sequence[_Step], base: Version | None) -> Version:
        target = steps[-1].manifest
        routes = base.routes if base else Routes(self._bundle.layout(steps[0].manifest))
        try:
            networks = self._networks(target, routes, base)
            with ExitStack() as undo:
                view = self._rows(steps, routes, base.view if base else None)
                undo.callback(view.release)
                version = Version(target, routes, view, networks, self._shelf(steps, routes, base))
                version.warm_up(_WARM_ROWS)
                undo.pop_all()
        except LongtailError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            where, problem = self._bundle.where(target.version), str(error) or repr(error)
            raise BadVersionError(f"{where} will not run: {problem}") from error
        return version

    def _networks(self, manifest: BundleManifest, routes: Routes, base: Version | None) -> Networks:
        files = [self._bundle.read(manifest.version, file).tobytes() for file in manifest.networks]
        return Networks(routes.layout, files, self._threads, base.networks if base else None)

    def _shelf(self, steps: Sequence[_Step], routes: Routes, base: Version | None) -> Shelf | None:
        shapes = routes.layout.tables
        if not routes.layout.context.catalogue:
            return None
        shelf = base.shelf if base and base.shelf else Shelf(*map(Layers, shapes[:2]))
        parts = (self._bundle.rows(step.manifest.version, step.files, shapes) for step in steps)
        return shelf.changed(itertools.chain.from_iterable(parts))

    def _rows(self, steps: Sequence[_Step], routes: Routes, start: View | None) -> View:
        view, shapes = start, routes.layout.tables
        for manifest, files, shortcut in steps:
            rows, before = (
                _Reread(partial(self._bundle.rows, manifest.version, files, shapes)),
                view,
            )
            try:
                if before is None:
                    view = self._store.load(manifest, shapes, rows)
                else:
                    view = before.apply(manifest, rows)
            except BadVersionError as error:
                if not shortcut:
                    self.broken[manifest.version] = str(error)
                raise
            finally:
                if before is not None and before is not start:
                    before.release()
        assert view is not None
        return view
