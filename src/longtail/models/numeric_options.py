"""The `[model.numbers]` section of a run config: a net for each number."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from longtail.nn.numeric import NumericEmbedding
from longtail.settings import Settings, default_tag

_Width = Annotated[int, Field(ge=1, le=1024)]


class _NumberNet(Settings):
    """The settings of the numbers' nets. All but `clip` are `NumericEmbedding`'s.

    Attributes:
        clip: a number is held within this many standard deviations, which a table can cover.
    """

    kind: str
    dim: _Width = 8
    clip: float = Field(default=8.0, gt=0, le=1000)

    def build(self, features: int) -> NumericEmbedding:
        return NumericEmbedding(features, **self.model_dump(exclude={"clip"}))


class MLPNumbers(_NumberNet):
    kind: Literal["mlp"] = "mlp"
    hidden: Annotated[tuple[_Width, ...], Field(min_length=1)] = (32, 32)


class PeriodicNumbers(_NumberNet):
    kind: Literal["periodic"] = "periodic"
    frequencies: _Width = 24
    scale: PositiveFloat = 0.1


class AutoDisNumbers(_NumberNet):
    kind: Literal["autodis"] = "autodis"
    buckets: int = Field(default=32, ge=2, le=1024)
    temperature: PositiveFloat = 1.0


NumericOptions = Annotated[
    MLPNumbers | PeriodicNumbers | AutoDisNumbers,
    Field(discriminator="kind"),
    default_tag(kind="mlp"),
]
