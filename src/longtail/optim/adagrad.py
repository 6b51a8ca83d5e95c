from typing import Unpack

from longtail.errors import InvalidValueError
from longtail.optim.optimizer import Common, Group, Rule, TableOptimizer, Tables
from longtail.table.checks import number


class Adagrad(TableOptimizer):
    """torch's Adagrad: a += g², then w -= lr / (1 + (t - 1) * lr_decay) * g / (√a + eps)."""

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        lr_decay: float = 0,
        *,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **common: Unpack[Common],
    ) -> None:
        own = {
            "lr": lr,
            "lr_decay": lr_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(tables, own, common)

    def _rule(self, group: Group) -> Rule:
        names = ("lr", "lr_decay", "initial_accumulator_value", "eps")
        settings = [number(name, group[name], at_least=0) for name in names]
        if max(settings[2:]) < 1e-37:
            raise InvalidValueError(
                "eps and initial_accumulator_value are both 0, so a zero gradient would divide "
                "0 by 0; raise either"
            )
        return "adagrad", settings


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for the whole row, a += mean(g²): about half the memory."""

    def _rule(self, group: Group) -> Rule:
        return "rowwise_adagrad", super()._rule(group)[1]
