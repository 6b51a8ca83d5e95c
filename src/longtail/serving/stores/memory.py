"""Rows in memory: one base, under an overlay for each delta that some request may not yet see."""

from collections.abc import Iterable, Sequence

from longtail.bundle.rows import Layer, Rows, TableShape, layer_of
from longtail.checkpoint.manifest import Stamp
from longtail.serving.stores.base import OverlayView, RowStore, View, Wanted


class MemoryStore(RowStore):
    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        return _MemoryView(shapes, [layer_of(shapes, rows, shared=True)], family=[])


class _MemoryView(OverlayView[Layer]):
    def __init__(
        self, shapes: Sequence[TableShape], stack: list[Layer], family: list[OverlayView[Layer]]
    ) -> None:
        super().__init__(stack, family)
        self._shapes = shapes

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        return self._stack

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        overlay = layer_of(self._shapes, changes, overlay=True, shared=True)
        return _MemoryView(self._shapes, [overlay, *self._stack], self._family)
