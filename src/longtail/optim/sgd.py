from typing import Unpack

from longtail.optim.optimizer import Common, Group, Rule, TableOptimizer, Tables
from longtail.table.checks import number


class SGD(TableOptimizer):
    """w -= lr * g, with no momentum and no state."""

    def __init__(self, tables: Tables, lr: float = 1e-3, **common: Unpack[Common]) -> None:
        super().__init__(tables, {"lr": lr}, common)

    def _rule(self, group: Group) -> Rule:
        return "sgd", [number("lr", group["lr"], at_least=0)]
