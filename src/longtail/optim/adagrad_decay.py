from typing import Unpack

from longtail.optim.optimizer import Common, Group, Rule, TableOptimizer, Tables
from longtail.table.checks import integer, number


class AdagradDecay(TableOptimizer):
    """Adagrad that forgets, so that its steps do not dwindle in endless training.

    A row owes one decay, a = max(rate * a, initial), for every `accumulator_decay_step` steps of
    the table's clock, and pays at most one at each of its updates. Then a += g² and
    w -= lr * g / √a.
    """

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        initial_accumulator_value: float = 0.1,
        accumulator_decay_step: int = 100_000,
        accumulator_decay_rate: float = 0.9,
        **common: Unpack[Common],
    ) -> None:
        own = {
            "lr": lr,
            "initial_accumulator_value": initial_accumulator_value,
            "accumulator_decay_step": accumulator_decay_step,
            "accumulator_decay_rate": accumulator_decay_rate,
        }
        super().__init__(tables, own, common)

    def _rule(self, group: Group) -> Rule:
        return "adagrad_decay", [
            number("lr", group["lr"], at_least=0),
            number("initial_accumulator_value", group["initial_accumulator_value"], above=1e-37),
            integer("accumulator_decay_step", group["accumulator_decay_step"], 1),
            number("accumulator_decay_rate", group["accumulator_decay_rate"], above=0, below=1),
        ]
