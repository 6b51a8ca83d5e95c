"""What all optimizers over tables share."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias, TypedDict

import torch

from longtail.device import limit_of
from longtail.errors import InvalidTypeError, InvalidValueError, StateError
from longtail.optim import stepping
from longtail.table import checks
from longtail.table.state import TableState, discard_gradients, exchange_of, state_of
from longtail.table.table import Table
from longtail.torch_internals import Optimizer, never_compiled

Tables: TypeAlias = Mapping[str, Table] | Iterable[Table] | Iterable[dict[str, Any]]
"""`lt.tables(model)`, a list of tables, or groups such as `{"tables": [...], "lr": 0.1}`."""
Group: TypeAlias = Mapping[str, Any]
Rule: TypeAlias = tuple[str, list[float]]
"""The name of a rule in csrc/kernels/rules/, and the numbers that it takes."""

_TORCH_GROUP_KEYS = {"name", "initial_lr", "max_lr", "min_lr"}  # A label, and schedulers' own.


class Common(TypedDict, total=False):
    """The settings that every optimizer takes.

    Attributes:
        weight_decay: Adds this times the row to its gradient, after clipping and before the
            rule, for the rows that the step sees. 0 by default.
        shrink: L2 on every row, seen or not: each `shrink_every` steps, w *= (1 + rate * shrink)
            ** -shrink_every, where rate is the rule's learning rate for that element. It touches
            the whole table, so the next delta holds all of it. 0 by default.
        shrink_every: 8 by default.
        maximize: Go up the gradient.
    """

    weight_decay: float
    shrink: float
    shrink_every: int
    maximize: bool


class TableOptimizer(Optimizer):
    """A torch optimizer whose parameters are tables, so schedulers and hooks work.

    Per-row state belongs to the table. A table has one optimizer at a time: the newest takes it
    over, and keeps the state if it has the same rule. In `param_groups`, an empty tensor stands
    in for each table.
    """

    _common_defaults: ClassVar[dict[str, Any]] = {
        "weight_decay": 0,
        "shrink": 0,
        "shrink_every": 8,
        "maximize": False,
    }
    # Makes GradScaler hand its scale to step(), which refuses it, instead of skipping the tables.
    _step_supports_amp_scaling = True
    _has_device_tiers = False

    def __init__(self, tables: Tables, own: dict[str, Any], common: Common) -> None:
        self._tables: list[list[Table]] = []  # For each group.
        self.defaults = own | self._common_defaults
        self._check_settings(dict(common))
        defaults = self.defaults | common
        entries = _listed(tables)
        grouped = entries and all(isinstance(entry, Mapping) for entry in entries)
        groups = [dict(entry) for entry in entries] if grouped else [{"tables": entries}]
        self._constructed = False  # A refused constructor must take no table from its optimizer.
        super().__init__(groups, defaults)
        self._constructed = True
        self._claim(table for group in self._tables for table in group)

    def _rule(self, group: Group) -> Rule:
        """Checks the group's own settings. It runs at each step, since schedulers change them."""
        raise NotImplementedError

    def _weight_decay(self, group: Group) -> float:
        """How much of the row to add to its gradient."""
        return checks.number("weight_decay", group["weight_decay"], at_least=0)

    def _arguments(self, group: Group) -> tuple[str, list[float], float, bool, float, int]:
        return (
            *self._rule(group),
            self._weight_decay(group),
            bool(group["maximize"]),
            checks.number("shrink", group["shrink"], at_least=0),
            checks.integer("shrink_every", group["shrink_every"], 1),
        )

    def _check_settings(self, given: dict[str, Any]) -> None:
        if unknown := given.keys() - self.defaults.keys() - _TORCH_GROUP_KEYS:
            raise InvalidTypeError(
                f"{type(self).__name__} has no setting {unknown.pop()!r}, "
                f"only {', '.join(self.defaults)}"
            )
        self._arguments(self.defaults | given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group such as `{"tables": [table], "lr": 0.1}`."""
        options = dict(param_group)
        if "tables" not in options:
            raise InvalidValueError(f"a group needs a 'tables' entry, but has {list(options)}")
        tables = _listed(options.pop("tables"))
        self._check_new(tables)
        self._check_settings(options)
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
            state_of(table).optimizer = weakref.ref(self)
            if limit_of(table):
                self._has_device_tiers = True

    def _own_tables(self) -> list[TableState]:
        tables = [state_of(table) for group in self._tables for table in group]
        for table in tables:
            if table.optimizer() is not self:
                raise StateError(
                    f"{table} now belongs to a newer optimizer, and a table has one at a time; "
                    "use that one, or give each optimizer tables of its own"
                )
        return tables

    @never_compiled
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
        self._step(repeated=0)
        return loss

    def _step(self, repeated: int) -> None:
        tables = self._own_tables()
        _check_ranks(tables)
        groups = [
            (
                [one for one in map(state_of, members) if one.trainable],
                *self._arguments(group),
                repeated,
            )
            for members, group in zip(self._tables, self.param_groups, strict=True)
        ]
        if frozen := [table for table in tables if not table.trainable]:
            discard_gradients(frozen)
        if exchange := exchange_of(tables):
            exchange.before_step(groups)
        stepping.apply(groups, self._has_device_tiers)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the pending gradients. After `step()` there are none, so this is optional."""
        discard_gradients(self._own_tables())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables, "_constructed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim(table for group in state.get("_tables", ()) for table in group)


def step_all(optimizers: Iterable[torch.optim.Optimizer], repeated: int = 0) -> None:
    """Steps each, and drops its gradients.

    Args:
        repeated: How often this data has been trained on before. If it has, no id's count rises.
    """
    for optimizer in optimizers:
        if isinstance(optimizer, TableOptimizer):
            optimizer._step(int(repeated))
            continue
        optimizer.step()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


def _check_ranks(tables: Iterable[TableState]) -> None:
    ranks = torch.distributed
    if not (ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1):
        return
    for table in tables:
        if table.trainable and not (table.exchange or table.local):
            raise StateError(
                f"{table} is not shared among the {ranks.get_world_size()} torch.distributed "
                "ranks, so their copies would drift apart; call lt.distributed.shard(model), or "
                "set table.local = True if each rank is meant to have rows of its own"
            )


def _listed(tables: Any) -> list[Any]:
    if isinstance(tables, Mapping):
        is_group = "tables" in tables and not isinstance(tables["tables"], Table)
        return [tables] if is_group else list(tables.values())
    return list(tables) if isinstance(tables, Iterable) else [tables]
