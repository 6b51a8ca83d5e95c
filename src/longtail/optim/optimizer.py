"""What all optimizers over tables share."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import torch

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError, StateError
from longtail.table import checks
from longtail.table.faults import explain
from longtail.table.locks import holding
from longtail.table.table import Table

Tables: TypeAlias = Mapping[str, Table] | Iterable[Table] | Iterable[dict[str, Any]]
"""`lt.tables(model)`, a list of tables, or groups such as `{"tables": [...], "lr": 0.1}`."""
Group: TypeAlias = Mapping[str, Any]

_TORCH_GROUP_KEYS = {"name", "initial_lr", "max_lr", "min_lr"}  # A label, and schedulers' own.


class TableOptimizer(torch.optim.Optimizer):
    """A torch optimizer whose parameters are tables, so schedulers and hooks work.

    Per-row state belongs to the table. A table has one optimizer at a time: the newest takes it
    over, and keeps the state if it has the same rule. In `param_groups`, an empty tensor stands
    in for each table.
    """

    _rule: ClassVar[str]  # Its name in csrc/kernels/rules/.
    # Makes GradScaler hand its scale to step(), which refuses it, instead of skipping the tables.
    _step_supports_amp_scaling = True

    def __init__(self, tables: Tables, **defaults: Any) -> None:
        self._tables: list[list[Table]] = []  # For each group.
        self._arguments(defaults)
        entries = _listed(tables)
        grouped = entries and all(isinstance(entry, Mapping) for entry in entries)
        groups = [dict(entry) for entry in entries] if grouped else [{"tables": entries}]
        self._constructed = False  # A refused constructor must take no table from its optimizer.
        super().__init__(groups, defaults)
        self._constructed = True
        self._claim(table for group in self._tables for table in group)

    def _settings(self, group: Group) -> list[float]:
        """The checked numbers that the rule takes, in its order."""
        raise NotImplementedError

    def _arguments(self, group: Group) -> tuple[str, list[float], float, bool]:
        decay = checks.number("weight_decay", group["weight_decay"], at_least=0)
        return self._rule, self._settings(group), decay, bool(group["maximize"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group such as `{"tables": [table], "lr": 0.1}`."""
        options = dict(param_group)
        if "tables" not in options:
            raise InvalidValueError(f"a group needs a 'tables' entry, but has {list(options)}")
        tables = _listed(options.pop("tables"))
        self._check_new(tables)
        if unknown := options.keys() - self.defaults.keys() - _TORCH_GROUP_KEYS:
            raise InvalidValueError(
                f"{type(self).__name__} has no setting {unknown.pop()!r}, "
                f"only {', '.join(self.defaults)}"
            )
        self._arguments(self.defaults | options)
        stand_ins = [torch.empty(0, device="cpu") for _ in tables]
        super().add_param_group(options | {"params": stand_ins})
        self._tables.append(tables)
        if self._constructed:
            self._claim(tables)

    def _check_new(self, tables: list[Any]) -> None:
        if not tables:
            raise InvalidValueError(f"{type(self).__name__} got no tables; pass lt.tables(model)")
        seen = {table for group in self._tables for table in group}
        for table in tables:
            if not isinstance(table, Table):
                raise InvalidTypeError(
                    f"lt.optim.{type(self).__name__} takes tables, not {type(table).__name__}; "
                    "pass lt.tables(model), and give model.parameters() to a torch optimizer"
                )
            if table in seen:
                raise InvalidValueError(f"{table} is listed twice; list a shared table once")
            seen.add(table)

    def _claim(self, tables: Iterable[Table]) -> None:
        for table in tables:
            table._optimizer = weakref.ref(self)

    def _own_tables(self) -> list[Table]:
        tables = [table for group in self._tables for table in group]
        for table in tables:
            if table._optimizer is None or table._optimizer() is not self:
                raise StateError(
                    f"{table} now belongs to a newer optimizer, and a table has one at a time; "
                    "use that one, or give each optimizer tables of its own"
                )
        return tables

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Inserts and updates the rows that backward reached, and consumes their gradient.

        Raises:
            NonFiniteGradientError: A gradient is NaN or infinite. All were discarded, and no
                table changed.
        """
        if hasattr(self, "found_inf"):
            vars(self).pop("grad_scale", None), vars(self).pop("found_inf")
            raise StateError(
                "GradScaler cannot unscale the gradients of tables; use bfloat16 autocast, which "
                "needs no GradScaler"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        tables = self._own_tables()
        groups = [
            ([table._core for table in members if table.trainable], *self._arguments(group))
            for members, group in zip(self._tables, self.param_groups, strict=True)
        ]
        with holding([table._write_lock for table in tables]):
            if frozen := [table._core for table in tables if not table.trainable]:
                _core.discard_gradients(frozen)
            try:
                _core.step(groups, torch.get_num_threads())
            except _core.Fault as fault:
                raise explain(fault, [table for table in tables if table.trainable]) from None
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the pending gradients. After `step()` there are none, so this is optional."""
        _core.discard_gradients([table._core for table in self._own_tables()])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim(table for group in state.get("_tables", ()) for table in group)


def _listed(tables: Any) -> list[Any]:
    if isinstance(tables, Mapping):
        is_group = "tables" in tables and not isinstance(tables["tables"], Table)
        return [tables] if is_group else list(tables.values())
    return list(tables) if isinstance(tables, Iterable) else [tables]
