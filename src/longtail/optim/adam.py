from longtail.errors import InvalidTypeError
from longtail.optim.optimizer import Group, TableOptimizer, Tables
from longtail.table.checks import number


class Adam(TableOptimizer):
    """torch's SparseAdam. The moments of a row move only in the steps that see it.

    m += (1 - β₁)(g - m) and v += (1 - β₂)(g² - v), then
    w -= lr * √(1 - β₂ᵗ) / (1 - β₁ᵗ) * m / (√v + eps), where t counts the table's steps.
    """

    _rule = "adam"

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(
            tables, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def _settings(self, group: Group) -> list[float]:
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InvalidTypeError(f"betas must be a pair of numbers, not {betas!r}")
        return [
            number("lr", group["lr"], at_least=0),
            *(number(f"betas[{i}]", beta, at_least=0, below=1) for i, beta in enumerate(betas)),
            number("eps", group["eps"], at_least=1e-37),
        ]
