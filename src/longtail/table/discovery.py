"""Finds and names the tables of a torch model."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table.ranks import ALONE, Ranks
from longtail.table.state import Exchange, TableState, exchange_of, state_of
from longtail.table.table import Table

dense_only: ContextVar[bool] = ContextVar("dense_only", default=False)
"""While set, `state_dict` and `load_state_dict` leave tables out: checkpoints stream them."""
_enlisted: WeakKeyDictionary[Any, Ranks] = WeakKeyDictionary()


class TableHolder:
    """A module that looks keys up in tables."""

    def _held_tables(self) -> Mapping[str, Table]:
        """Its tables, by what each adds to the module's path: "" for a module's only one."""
        raise NotImplementedError


class Wrapper:
    """A module around the user's own, which is its `module`."""


def tables(model: Any) -> dict[str, Table]:
    """Maps names to the tables in `model`. A shared table appears once.

    A table's name is the one that it was given, or else its first module path.
    """
    if not hasattr(model, "named_modules"):
        raise InvalidTypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    found: dict[str, Table] = {}
    seen: set[Table] = set()
    for path, table in _paths(unwrapped(model)):
        if table in seen:
            continue
        seen.add(table)
        state = state_of(table)
        state.path = plain_path(path) or "table"
        name = state.given_name or state.path
        if found.setdefault(name, table) is not table:
            raise InvalidValueError(f"two tables are named {name!r}; give one another name=")
    return found


def table_states(model: Any) -> dict[str, TableState]:
    """Maps the same names as `tables` does to the tables' insides."""
    return {name: state_of(table) for name, table in tables(model).items()}


def enlist(model: Any, exchange: Exchange) -> None:
    """Notes that the ranks train this model together, even if it has no table."""
    _enlisted[unwrapped(model)] = exchange


def ranks_for(model: Any) -> Ranks:
    """Finds the ranks that save, load and score the model together."""
    return exchange_of(table_states(model).values()) or _enlisted.get(unwrapped(model), ALONE)


def unwrapped(model: Any) -> Any:
    """The user's own module, out of the wrappers of torch.compile and DistributedDataParallel."""
    while True:
        if "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif isinstance(model, Wrapper) or type(model).__name__ == "DistributedDataParallel":
            model = model.module
        else:
            return model


def plain_path(path: str) -> str:
    """A module path as it would be without torch.compile."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def _paths(model: Any) -> Iterator[tuple[str, Table]]:
    modules = list(model.named_modules())
    for path, module in modules:
        if isinstance(module, TableHolder):
            for suffix, table in module._held_tables().items():
                yield ".".join(filter(None, (path, suffix))), table
    for path, module in modules:  # A table that is only an attribute must not miss a checkpoint.
        for attribute, value in vars(module).items():
            if isinstance(value, Table):
                yield ".".join(filter(None, (path, attribute))), value
