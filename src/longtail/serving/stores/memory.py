"""Rows in memory: one base, under an overlay for each delta that some request may not yet see."""

from collections.abc import Iterable, Sequence

from longtail.bundle.rows import Layer, Rows, TableShape, layer_of
from longtail.checkpoint.manifest import Stamp
from longtail.serving.stores.base import RowStore, View, Wanted


class MemoryStore(RowStore):
    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        return _Stack(shapes, [layer_of(shapes, rows)], family=[])


class _Stack(View):
    """Overlays, newest first, and then the base, which it shares with the views in `family`."""

    def __init__(
        self, shapes: Sequence[TableShape], layers: list[Layer], family: list["_Stack"]
    ) -> None:
        self._shapes, self._layers, self._family = shapes, layers, family
        family.append(self)

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        return self._layers

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        overlay = layer_of(self._shapes, changes, overlay=True)
        return _Stack(self._shapes, [overlay, *self._layers], self._family)

    def release(self) -> None:
        self._family.remove(self)
        self._layers = []
        while overlay := self._oldest_common_overlay():
            # Every reader looks through it, so none can tell how far the merge has come.
            self._family[0]._layers[-1].absorb(overlay)
            for view in self._family:
                view._layers = [layer for layer in view._layers if layer is not overlay]

    def _oldest_common_overlay(self) -> Layer | None:
        oldest = {view._layers[-2] if len(view._layers) > 1 else None for view in self._family}
        return oldest.pop() if len(oldest) == 1 else None
