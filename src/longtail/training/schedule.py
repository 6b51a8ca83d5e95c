"""The `[optimizer.schedule]` section of a run config: how the learning rates change."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from longtail.data.settings import Settings


class Schedule(Settings):
    """A factor on all learning rates. It depends on the step alone, so it has no state to save.

    Attributes:
        warmup: the steps over which the factor rises evenly to 1.
        steps: the step at which it has fallen to `floor`, where it stays. None until the config
            is resolved against the data.
    """

    kind: Literal["constant", "linear", "cosine", "exponential", "inverse_sqrt"] = "constant"
    warmup: NonNegativeInt = 0
    steps: PositiveInt | None = None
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
        """For the step with this number, the first being 1."""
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
