"""Where the rows of a bundle's versions are kept while they are served.

One thread loads, applies and releases. Meanwhile any number of others read views that have not
been released.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.rows import Layer, Rows, TableShape
from longtail.checkpoint.manifest import Stamp
from longtail.data.context.records import PAGE_BYTES
from longtail.errors import LongtailWarning, StorageError
from longtail.table.keys import KeyArray

Wanted: TypeAlias = Callable[[], Mapping[int, KeyArray]]
"""Gives, by table, the sorted and distinct keys that a batch needs."""


class StoreDownError(StorageError):
    """The store cannot be reached, or has lost rows. No version is at fault."""


class View(ABC):
    """The rows of one version. They never change."""

    @property
    def failed(self) -> bool:
        """Whether its rows are lost, so that nothing but a full load will bring them back."""
        return False

    @abstractmethod
    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        """Return layers, newest first, that hold at least the wanted keys' rows.

        A store that is not in memory fetches those rows, and returns `[layer_of(shapes, rows)]`.
        """

    def pages(self, table: int, keys: KeyArray) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        """Reads distinct keys' rows of a table of records, as they are stored."""
        found, rows = np.empty(len(keys), np.bool_), np.zeros((len(keys), PAGE_BYTES), np.uint8)
        if len(keys):
            layers = self.layers(lambda: {table: np.sort(keys)})
            _core.serving.read_rows(layers, table, keys, found, rows)
        return found, rows

    @abstractmethod
    def apply(self, version: Stamp, changes: Iterable[Rows]) -> "View":
        """Return a new view: this one with the changes made in order.

        If it raises, as `changes` does on a damaged file, nothing is left behind. A view may be
        applied to again after its child has been released unused. Each pass over `changes` reads
        them anew.
        """

    @abstractmethod
    def release(self) -> None:
        """Free the view, once nothing reads it any more. Views made from it stay usable."""


class _Absorbing(Protocol):
    def absorb(self, overlay: Any, /) -> object: ...


L = TypeVar("L", bound=_Absorbing)


class OverlayView(View, Generic[L]):
    """A view that is a base of rows, under one overlay for each delta since.

    An overlay is merged into the base once every view of that base has it.

    Args:
        stack: The overlays, newest first, and then the base.
        family: The views that share the base. This one joins them.
    """

    def __init__(self, stack: list[L], family: list["OverlayView[L]"]) -> None:
        self._stack, self._family = stack, family
        family.append(self)

    def release(self) -> None:
        self._family.remove(self)
        self._stack = []
        while overlay := self._oldest_common_overlay():
            base = self._family[0]._stack[-1]
            try:  # Every reader looks through it, so none can tell how far the merge has come.
                base.absorb(overlay)
            except StorageError as error:
                warnings.warn(f"a delta stays unmerged for now: {error}", LongtailWarning, 2)
                return
            for view in self._family:
                view._stack = [*view._stack[:-2], base]

    def _oldest_common_overlay(self) -> L | None:
        oldest = {view._stack[-2] if len(view._stack) > 1 else None for view in self._family}
        return oldest.pop() if len(oldest) == 1 else None


class RowStore(ABC):
    """Makes views. Those of several full versions may be alive at once."""

    takes_shortcuts: ClassVar[bool] = True
    """Whether a periodic full version may arrive through `apply`, as a delta."""

    @abstractmethod
    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        """Load a full version, whose keys are all distinct. If it raises, nothing is left.

        Each pass over `rows` reads them anew.
        """
