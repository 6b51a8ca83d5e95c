"""Where the rows of a bundle's versions are kept while they are served.

One thread loads, applies and releases. Meanwhile any number of others read views that have not
been released.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, TypeAlias

from longtail.bundle.rows import Layer, Rows, TableShape
from longtail.checkpoint.manifest import Stamp
from longtail.errors import StorageError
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
        """Layers, newest first, that hold at least the wanted keys' rows.

        A store that is not in memory fetches those rows, and returns `[layer_of(shapes, rows)]`.
        """

    @abstractmethod
    def apply(self, version: Stamp, changes: Iterable[Rows]) -> "View":
        """A new view: this one with the changes made in order.

        If it raises, as `changes` does on a damaged file, nothing is left behind. A view may be
        applied to again after its child has been released unused. Each pass over `changes` reads
        them anew.
        """

    @abstractmethod
    def release(self) -> None:
        """Called once, when nothing reads this view any more. Its descendants live on."""


class RowStore(ABC):
    """Makes views. Those of several full versions may be alive at once."""

    takes_shortcuts: ClassVar[bool] = True
    """Whether a periodic full version may arrive through `apply`, as a delta."""

    @abstractmethod
    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        """A view of a full version, whose keys are all distinct. If it raises, nothing is left.

        Each pass over `rows` reads them anew.
        """
