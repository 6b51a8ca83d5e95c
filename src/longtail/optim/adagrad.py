from longtail.errors import InvalidValueError
from longtail.optim.optimizer import Group, TableOptimizer, Tables
from longtail.table.checks import number


class Adagrad(TableOptimizer):
    """torch's Adagrad: a += g², then w -= lr / (1 + (t - 1) * lr_decay) * g / (√a + eps)."""

    _rule = "adagrad"

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            tables,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def _settings(self, group: Group) -> list[float]:
        names = ("lr", "lr_decay", "initial_accumulator_value", "eps")
        settings = [number(name, group[name], at_least=0) for name in names]
        if max(settings[2:]) < 1e-37:
            raise InvalidValueError(
                "eps and initial_accumulator_value are both 0, so a zero gradient would divide "
                "0 by 0; raise either"
            )
        return settings
