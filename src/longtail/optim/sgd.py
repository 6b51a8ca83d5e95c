from longtail.optim.optimizer import Group, TableOptimizer, Tables
from longtail.table.checks import number


class SGD(TableOptimizer):
    """w -= lr * g, with no momentum and no state."""

    _rule = "sgd"

    def __init__(
        self, tables: Tables, lr: float = 1e-3, *, weight_decay: float = 0, maximize: bool = False
    ) -> None:
        super().__init__(tables, lr=lr, weight_decay=weight_decay, maximize=maximize)

    def _settings(self, group: Group) -> list[float]:
        return [number("lr", group["lr"], at_least=0)]
