"""Names what each optimizer trains, so that saved state goes back to the same things."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from longtail.errors import InvalidValueError
from longtail.table.discovery import plain_path, tables, unwrapped
from longtail.table.table import Table

Groups: TypeAlias = list[list[str]]
"""For each of an optimizer's groups, its members' names, as in a `LoadReport`."""


def check_held(model: Any, optimizers: Sequence[Any]) -> None:
    held = set(tables(model).values())
    for optimizer in optimizers:
        for group in _members(optimizer):
            for member in group:
                if isinstance(member, Table) and member not in held:
                    raise InvalidValueError(
                        f"{type(optimizer).__name__} trains {member}, which is not in the model "
                        "and would not be saved; keep its module as an attribute, or in a "
                        "torch.nn.ModuleList or ModuleDict rather than a plain list or dict"
                    )


def named(model: Any, optimizers: Sequence[Any]) -> list[Groups]:
    """Names the members of each optimizer's groups. One outside the model is named by its shape."""
    names = {id(one): plain_path(name) for name, one in unwrapped(model).named_parameters()}
    names |= {id(table): f"table {name}" for name, table in tables(model).items()}

    def name_of(member: Any) -> str:
        return names.get(id(member)) or str(list(getattr(member, "shape", ())))

    return [[list(map(name_of, group)) for group in _members(one)] for one in optimizers]


def fitted(state: dict[str, Any], saved: Groups, own: Groups) -> dict[str, Any] | None:
    """Reorders a saved state to match `own`, or returns None if it was saved for other groups."""
    if saved == own:
        return state
    was, now = ([sorted(names) for names in groups] for groups in (saved, own))
    # A scheduler's lists follow the groups' order too, but cannot be told from its other lists.
    if "param_groups" not in state:
        return state if was == now else None
    if sorted(was) != sorted(now):
        return None
    left, groups = list(zip(saved, state["param_groups"], strict=True)), []
    for names in own:
        index = [sorted(old) for old, _ in left].index(sorted(names))
        old, group = left.pop(index)
        lists = group.keys() & {"params", "param_names"}
        groups.append(group | {key: _reordered(group[key], old, names) for key in lists})
    return state | {"param_groups": groups}


def _reordered(values: list[Any], old: list[str], new: list[str]) -> list[Any]:
    by_name: dict[str, list[Any]] = {}
    for name, value in zip(old, values, strict=True):
        by_name.setdefault(name, []).append(value)
    return [by_name[name].pop(0) for name in new]


def _members(optimizer: Any) -> list[list[Any]]:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # A scheduler goes by its optimizer's.
    parameters = [group["params"] for group in getattr(optimizer, "param_groups", ())]
    return getattr(optimizer, "_tables", parameters)  # Those of lt.optim only stand in for tables.
