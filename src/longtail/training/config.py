"""The run config: everything that decides what a run trains."""

import os
import re
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from longtail.data.features import Feature, FeatureSpec
from longtail.data.settings import Settings
from longtail.data.source import Format
from longtail.models import ModelOptions
from longtail.models.deepfm import DeepFMOptions
from longtail.models.recommender import Recommender
from longtail.models.tables import TableOptions
from longtail.training.optimizers import OptimizerOptions

_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Names = Annotated[tuple[str, ...], _ONE_OR_MANY]
_Paths = Annotated[tuple[Annotated[str, AfterValidator(os.path.abspath)], ...], _ONE_OR_MANY]
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def absolute(place: str) -> str:
    """A path that means the same from any working directory. A URL already does."""
    return place.rstrip("/") if "://" in place else os.path.abspath(os.path.expanduser(place))


def _interval(value: object) -> int | str:
    found = re.fullmatch(r"([0-9]+)|([0-9]+(?:\.[0-9]+)?)[smh]", str(value))
    if not found or not float(found[1] or found[2]):
        raise ValueError(f"{value!r} is not an interval; give steps (500) or a time (30s, 5m, 1h)")
    return int(found[1]) if found[1] else found[0]


class DataOptions(Settings):
    """Where the rows come from, and which columns are not features."""

    train: _Paths = ()
    valid: _Paths = ()
    format: Format = "auto"
    labels: _Names = ()
    ignore: _Names = ()
    holdout: float = Field(default=0.1, gt=0, lt=1)
    shuffle_rows: PositiveInt = 262_144

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.train:
            raise ValueError("no training data was given; name at least one file")
        if not self.labels:
            raise ValueError("no label was given; name its column with --label")
        for label in self.labels:
            if self.labels.count(label) > 1 or label in self.ignore:
                raise ValueError(f"the label {label!r} is also ignored or repeated; name it once")
        return self


class TrainOptions(Settings):
    """The length of training, when to save, and when to give up. See `EarlyStopping`."""

    epochs: PositiveInt = 20
    batch_size: int = Field(default=1024, ge=2)
    validate_every: PositiveInt | None = None
    patience: PositiveInt = 4
    lr_cuts: int = Field(default=1, ge=0)
    lr_cut_factor: float = Field(default=0.2, gt=0, lt=1)
    checkpoint_every: Annotated[int | str, BeforeValidator(_interval)] = "60s"

    def checkpoint_due(self, steps: int, seconds: float) -> bool:
        """Whether to save, this long after the last save."""
        every = self.checkpoint_every
        if isinstance(every, int):
            return steps >= every
        return seconds >= float(every[:-1]) * _SECONDS[every[-1]]


class RunConfig(Settings):
    """A run's settings. Once resolved against the data, they repeat the run."""

    format_version: Literal[1] = 1
    seed: int = Field(default=0, ge=0, lt=2**63)
    warm_start: Annotated[str, Field(min_length=1), AfterValidator(absolute)] | None = None
    data: DataOptions
    model: ModelOptions = DeepFMOptions()
    tables: TableOptions = TableOptions()
    optimizer: OptimizerOptions = OptimizerOptions()
    train: TrainOptions = TrainOptions()
    features: dict[str, Feature] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _labels_are_not_features(self) -> Self:
        for label in self.data.labels:
            if label in self.features:
                raise ValueError(f"{label!r} is a label and a feature; remove it from [features]")
        return self

    @property
    def spec(self) -> FeatureSpec:
        """The features of a resolved config."""
        return FeatureSpec(features=self.features)

    def build_model(self) -> Recommender:
        """An untrained model for a resolved config."""
        outputs = len(self.data.labels)
        return Recommender(self.spec, self.model, self.tables, outputs=outputs, seed=self.seed)

    def to_toml(self) -> str:
        """The whole config, defaults included."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))
