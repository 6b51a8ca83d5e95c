"""The update rules, as sections of a run config.

Those for tables mirror the classes of `lt.optim`, and those for the dense network `torch.optim`'s.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

import longtail as lt
from longtail.optim.optimizer import TableOptimizer
from longtail.settings import Kept, Settings, default_tag

# From 0, Adagrad moves a new row by a full `lr`, however faint its gradient. From the customary
# 0.1 it hardly moves at all, since the loss is a mean over the batch. This is about one row's.
_FIRST_SUM = 1e-6

_Fraction = Annotated[float, Field(ge=0, lt=1)]


class _AnyRule(Settings):
    """The base of all rules. Its fields other than `name` are the keywords of an optimizer."""

    name: str
    lr: PositiveFloat = 0.02
    weight_decay: NonNegativeFloat = 0.0

    def keywords(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name"}, exclude_none=True)


class _Averaging(_AnyRule):
    lr: PositiveFloat = 0.001
    betas: tuple[_Fraction, _Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8


class _Decoupled(_Averaging):
    weight_decay: NonNegativeFloat = 0.01


class Rule(_AnyRule):
    """A rule for tables."""

    optimizer: ClassVar[Callable[..., TableOptimizer]]

    @model_validator(mode="after")
    def _within_the_limits_of_the_library(self) -> Self:
        self.optimizer([self.group([lt.Table(1, seed=0)])])
        return self

    def shrinking(self, shrink: float) -> Self:
        """Returns the rule with a default `shrink`. Only the Adagrads, which it suits, take one."""
        return self

    @property
    def fades(self) -> bool:
        """Whether `optimizer.fade` applies: it is an Adagrad that has no sweep."""
        return False

    def group(self, tables: list[lt.Table]) -> dict[str, Any]:
        """Makes a parameter group for `optimizer`."""
        return self.keywords() | {"tables": tables}


class _Sweeping(Rule):
    """A rule that can shrink all rows. A `shrink` of None leaves that to `auto_shrink`."""

    shrink: NonNegativeFloat | None = None
    shrink_every: PositiveInt = 8


class SGDOptions(_Sweeping):
    optimizer = lt.optim.SGD

    name: Literal["sgd"] = "sgd"
    lr: PositiveFloat = 1.0


class _Summing(_Sweeping):
    initial_accumulator_value: Kept[PositiveFloat] = _FIRST_SUM

    def shrinking(self, shrink: float) -> Self:
        return self.model_copy(update={"shrink": shrink}) if self.shrink is None else self

    @property
    def fades(self) -> bool:
        return not self.shrink


class AdagradOptions(_Summing):
    optimizer = lt.optim.Adagrad

    name: Literal["adagrad"] = "adagrad"


class RowwiseAdagradOptions(_Summing):
    optimizer = lt.optim.RowwiseAdagrad

    name: Literal["rowwise_adagrad"] = "rowwise_adagrad"


class AdagradDecayOptions(_Summing):
    optimizer = lt.optim.AdagradDecay

    name: Literal["adagrad_decay"] = "adagrad_decay"
    accumulator_decay_step: PositiveInt = 100_000
    accumulator_decay_rate: float = Field(default=0.9, gt=0, lt=1)


class AdamOptions(_Averaging, _Sweeping):
    optimizer = lt.optim.Adam

    name: Literal["adam"] = "adam"


class AdamWOptions(_Decoupled, _Sweeping):
    optimizer = lt.optim.AdamW

    name: Literal["adamw"] = "adamw"


class AdamAsyncOptions(_Averaging, _Sweeping):
    optimizer = lt.optim.AdamAsync

    name: Literal["adam_async"] = "adam_async"
    rmsprop: bool = False


class FTRLOptions(Rule):
    optimizer = lt.optim.FTRL

    name: Literal["ftrl"] = "ftrl"
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0
    initial_accumulator_value: PositiveFloat = 1e-10
    group_lasso: bool = False


RuleOptions = Annotated[
    SGDOptions
    | AdagradOptions
    | RowwiseAdagradOptions
    | AdagradDecayOptions
    | AdamOptions
    | AdamWOptions
    | AdamAsyncOptions
    | FTRLOptions,
    Field(discriminator="name"),
    default_tag(name="adagrad"),
]


class DenseAdam(_Averaging):
    name: Literal["adam"] = "adam"


class DenseAdamW(_Decoupled):
    name: Literal["adamw"] = "adamw"


class DenseAdagrad(_AnyRule):
    name: Literal["adagrad"] = "adagrad"
    lr: PositiveFloat = 0.01
    initial_accumulator_value: NonNegativeFloat = 0.0


class DenseSGD(_AnyRule):
    name: Literal["sgd"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: _Fraction = 0.0


DenseOptions = Annotated[
    DenseAdam | DenseAdamW | DenseAdagrad | DenseSGD,
    Field(discriminator="name"),
    default_tag(name="adam"),
]
