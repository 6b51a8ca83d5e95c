from typing import Unpack

from longtail.errors import InvalidTypeError
from longtail.optim.optimizer import Common, Group, Rule, TableOptimizer, Tables
from longtail.table.checks import number


class Adam(TableOptimizer):
    """torch's SparseAdam. The moments of a row move only in the steps that see it.

    m += (1 - β₁)(g - m) and v += (1 - β₂)(g² - v), then
    w -= lr * √(1 - β₂ᵗ) / (1 - β₁ᵗ) * m / (√v + eps), where t counts the table's steps.
    """

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(tables, {"lr": lr, "betas": betas, "eps": eps}, common)

    def _rule(self, group: Group) -> Rule:
        return "adam", _settings(group)


class AdamW(Adam):
    """Adam with decoupled decay: w *= 1 - lr * weight_decay, which never reaches the moments.

    It is the one rule whose `weight_decay` is not added to the gradient. The default is 0.01.
    """

    _common_defaults = Adam._common_defaults | {"weight_decay": 1e-2}

    def _rule(self, group: Group) -> Rule:
        return "adamw", [*_settings(group), super()._weight_decay(group)]

    def _weight_decay(self, group: Group) -> float:
        return 0


class AdamAsync(TableOptimizer):
    """Adam whose bias correction belongs to each table, as it does in `Adam` here too.

    With `rmsprop=True` there is none: v += (1 - β₂)(g² - v), m = β₁ m + lr * g / √(v + eps),
    and w -= m.
    """

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        rmsprop: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(tables, {"lr": lr, "betas": betas, "eps": eps, "rmsprop": rmsprop}, common)

    def _rule(self, group: Group) -> Rule:
        return "rmsprop" if group["rmsprop"] else "adam", _settings(group)


def _settings(group: Group) -> list[float]:
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InvalidTypeError(f"betas must be a pair of numbers, not {betas!r}")
    return [
        number("lr", group["lr"], at_least=0),
        *(number(f"betas[{i}]", beta, at_least=0, below=1) for i, beta in enumerate(betas)),
        number("eps", group["eps"], at_least=1e-37),
    ]
