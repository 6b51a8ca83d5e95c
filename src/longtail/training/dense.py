"""The update rules for the dense network, as sections of a run config. Each is torch's."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from longtail.data.settings import Settings
from longtail.models.sections import default_tag

_Fraction = Annotated[float, Field(ge=0, lt=1)]


class _DenseRule(Settings):
    optimizer: ClassVar[Callable[..., torch.optim.Optimizer]]
    fixed: ClassVar[dict[str, Any]] = {}

    name: str
    lr: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.0

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        """The optimizer. As one group, the parameters may be none."""
        settings = self.model_dump(exclude={"name"}) | self.fixed
        return self.optimizer([{"params": list(parameters)}], **settings)


class _Averaging(_DenseRule):
    fixed: ClassVar[dict[str, Any]] = {"fused": True}

    betas: tuple[_Fraction, _Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8


class DenseAdam(_Averaging):
    optimizer = torch.optim.Adam

    name: Literal["adam"] = "adam"


class DenseAdamW(_Averaging):
    optimizer = torch.optim.AdamW

    name: Literal["adamw"] = "adamw"
    weight_decay: NonNegativeFloat = 0.01


class DenseAdagrad(_DenseRule):
    optimizer = torch.optim.Adagrad

    name: Literal["adagrad"] = "adagrad"
    lr: PositiveFloat = 0.01
    initial_accumulator_value: NonNegativeFloat = 0.0


class DenseSGD(_DenseRule):
    optimizer = torch.optim.SGD

    name: Literal["sgd"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: _Fraction = 0.0


DenseOptions = Annotated[
    DenseAdam | DenseAdamW | DenseAdagrad | DenseSGD,
    Field(discriminator="name"),
    default_tag(name="adam"),
]
