"""The `[optimizer]` section of a run config, with its schedule of learning rates."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from longtail.config.rules import AdagradOptions, DenseAdam, DenseOptions, Rule, RuleOptions
from longtail.settings import ONLY_WHAT_WAS_SET, Fitted, Kept, Settings, overridden


class Schedule(Settings):
    """A factor on all learning rates. It depends on the step alone, so it has no state to save.

    Attributes:
        warmup: the steps over which the factor rises evenly to 1.
        steps: the step at which it has fallen to `floor`, where it stays. None until the config
            is resolved against the data.
    """

    kind: Literal["constant", "linear", "cosine", "exponential", "inverse_sqrt"] = "constant"
    warmup: NonNegativeInt = 0
    steps: Fitted[PositiveInt | None] = None
    floor: float = Field(default=0.01, gt=0, le=1)

    @model_validator(mode="after")
    def _workable(self) -> Self:
        if self.steps and not self.ends:
            raise ValueError(
                f"a {self.kind} schedule has no last step; remove `steps` or set `kind`"
            )
        if self.steps and self.steps <= self.warmup:
            raise ValueError(
                f"the warmup of {self.warmup:,} steps must end before step {self.steps:,}"
            )
        if self.kind == "inverse_sqrt" and not self.warmup:
            raise ValueError("inverse_sqrt falls as sqrt(warmup / step); set `warmup`")
        return self

    @property
    def ends(self) -> bool:
        """Whether it needs `steps`."""
        return self.kind in ("linear", "cosine", "exponential")

    def factor(self, step: int) -> float:
        """Returns the factor for the step with this number, the first being 1."""
        if step <= self.warmup:
            return step / self.warmup
        if self.kind == "constant":
            return 1.0
        if self.kind == "inverse_sqrt":
            return max(math.sqrt(self.warmup / step), self.floor)
        assert self.steps
        done = min((step - self.warmup) / (self.steps - self.warmup), 1)
        if self.kind == "exponential":
            return math.pow(self.floor, done)
        left = 1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.floor + (1 - self.floor) * left


class OptimizerOptions(Settings):
    """An optimizer for each part of the model.

    Attributes:
        tables: the rule for the features' vectors.
        features: by feature, changes to that rule, or with another `name` a rule of its own.
        wide: the rule for first-order weights.
        fade: the L2 penalty that vectors pay between epochs. None until the config is resolved.
        auto_shrink: whether a rule that sets no `shrink` sweeps with the usual one.
    """

    dense: DenseOptions = DenseAdam()
    tables: RuleOptions = AdagradOptions()
    features: Annotated[dict[str, RuleOptions], ONLY_WHAT_WAS_SET] = Field(default_factory=dict)
    wide: RuleOptions = AdagradOptions()
    fade: Kept[NonNegativeFloat | None] = None
    auto_shrink: Kept[bool] = False
    max_grad_norm: PositiveFloat | None = None
    schedule: Schedule = Schedule()

    @model_validator(mode="before")
    @classmethod
    def _features_default_to_the_rule_of_all(cls, given: Any) -> Any:
        match given:
            case {"tables": {"name": name}, "features": dict(features)}:
                sections = {key: _named(name, section) for key, section in features.items()}
                return given | {"features": sections}
        return given

    def rule_of(self, feature: str) -> Rule:
        """The rule for one feature's vectors."""
        own = self.features.get(feature, self.tables)
        return overridden(self.tables, own) if own.name == self.tables.name else own


def _named(name: Any, section: Any) -> Any:
    return {"name": name} | section if isinstance(section, dict) else section
