"""Lookups in many tables at once."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.nn.jagged import as_jagged
from longtail.nn.module import TableModule, checked_table
from longtail.nn.pooling import Pooler, checked_mode, strings_for
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class EmbeddingBagCollection(TableModule):
    """Pools the bags of many features in one call into the core.

    Args:
        tables: Each feature's table, in the order of the output's columns. Features may share a
            table, and tables may differ in width.
        mode: As for `EmbeddingBag`, or a mapping that gives each feature its own. A feature that is
            mapped to "max" ignores its weights.
    """

    def __init__(self, tables: Mapping[str, Table], mode: str | Mapping[str, str] = "sum") -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
            raise InvalidTypeError(f"tables must map features' names to tables, not {tables!r}")
        if not tables:
            raise InvalidValueError("an EmbeddingBagCollection needs at least one feature")
        self._tables = {name: checked_table(self, table) for name, table in tables.items()}
        self._width = sum(table.dim for table in tables.values())
        if isinstance(mode, Mapping) and (lacking := [n for n in tables if n not in mode]):
            raise InvalidValueError(f"mode has no entry for {lacking[0]!r}; give each feature one")
        if isinstance(mode, Mapping):
            self._pooler = Pooler(tuple(checked_mode(mode[name]) for name in tables))
        else:
            self._pooler = Pooler(checked_mode(mode))

    @property
    def tables(self) -> Mapping[str, Table]:
        return MappingProxyType(self._tables)

    def _held_tables(self) -> Mapping[str, Table]:
        return self._tables

    @never_compiled
    def forward(self, batch: Any) -> Tensor:
        """An `lt.Jagged` or KeyedJaggedTensor gives (B, sum of dims) float32.

        Features are matched by name, and any others in the batch are ignored.
        """
        jagged = as_jagged(batch)
        positions = {name: position for position, name in enumerate(jagged.features)}
        try:
            features = [positions[name] for name in self._tables]
        except KeyError as error:
            raise InvalidValueError(
                f"the batch has no feature {error.args[0]!r}, only {list(jagged.features)}"
            ) from None
        return self._pooler(
            list(self._tables.values()),
            features,
            jagged._values,
            jagged._offsets,
            jagged.weights,
            (jagged.batch_size, self._width),
            self.training,
            strings_for(self._tables.values(), jagged._values, jagged._raw),
            self._device,
            jagged._distinct,
        )

    def extra_repr(self) -> str:
        lines = [f"{name!r}: {table!r}," for name, table in self._tables.items()]
        return "\n".join([*lines, f"mode={self._pooler.mode!r}"])
