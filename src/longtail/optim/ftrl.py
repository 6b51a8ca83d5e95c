from typing import Unpack

from longtail.errors import InvalidValueError
from longtail.optim.optimizer import Common, Group, Rule, TableOptimizer, Tables
from longtail.table.checks import number


class FTRL(TableOptimizer):
    """FTRL-Proximal, which sets weights to exactly zero.

    n' = n + g² and z += g - (√n' - √n) * w / lr. Then w = -soft(z, l1) / (√n' / lr + 2 * l2),
    where soft moves each element towards 0 by l1, or with `group_lasso` shortens the whole row
    by l1. z starts from the row. Rows that become zero can be removed by
    `lt.evict.SmallNorm`.
    """

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        l1: float = 0,
        l2: float = 0,
        initial_accumulator_value: float = 0.1,
        group_lasso: bool = False,
        **common: Unpack[Common],
    ) -> None:
        own = {
            "lr": lr,
            "l1": l1,
            "l2": l2,
            "initial_accumulator_value": initial_accumulator_value,
            "group_lasso": group_lasso,
        }
        super().__init__(tables, own, common)

    def _rule(self, group: Group) -> Rule:
        if group["shrink"]:
            raise InvalidValueError("FTRL takes no shrink, since it has its own L2; use l2")
        names = ("l1", "l2", "initial_accumulator_value")
        l1, l2, initial = (number(name, group[name], at_least=0) for name in names)
        if max(l2, initial) < 1e-37:
            raise InvalidValueError(
                "l2 and initial_accumulator_value are both 0, so a zero gradient would divide "
                "0 by 0; raise either"
            )
        lr = number("FTRL's lr", group["lr"], at_least=0)
        return "ftrl", [lr, l1, l2, initial, bool(group["group_lasso"])]
