"""The run config: everything that decides what a run trains."""

from collections.abc import Iterator
from typing import Literal, Self

import tomli_w
from pydantic import (
    Field,
    model_validator,
)

from longtail.config.optimizer import OptimizerOptions
from longtail.config.ray import RayOptions, conflicts
from longtail.config.sections import (
    OnlineOptions,
    PublishOptions,
    ResolvedTrainOptions,
    TrainOptions,
)
from longtail.config.storage import StorageOptions
from longtail.config.tables import FeatureTable, TableOptions
from longtail.config.upgrade import upgraded
from longtail.data.context.completion import Completion
from longtail.data.context.spec import HISTORY, ContextSpec
from longtail.data.features import Feature, FeatureSpec
from longtail.data.options import DataOptions
from longtail.models.in_batch import InBatchModel
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.models.schema import Task
from longtail.models.zoo import ModelOptions
from longtail.models.zoo.deepfm import DeepFMOptions
from longtail.models.zoo.dssm import DSSMOptions
from longtail.models.zoo.sasrec import SASRecOptions
from longtail.settings import Fitted, Free, Place, Settings


class RunConfig(Settings):
    """A run's settings, as a user gives them. `resolve.resolved` fills in the rest."""

    format_version: Literal[2] = 2
    seed: int = Field(default=0, ge=0, lt=2**63)
    warm_start: Place | None = None
    data: DataOptions
    model: ModelOptions = DeepFMOptions()
    tables: TableOptions = TableOptions()
    optimizer: OptimizerOptions = OptimizerOptions()
    train: TrainOptions = TrainOptions()
    online: OnlineOptions = OnlineOptions()
    publish: Free[PublishOptions] = PublishOptions()
    storage: Free[StorageOptions] = StorageOptions()
    ray: Free[RayOptions] = RayOptions()
    features: Fitted[dict[str, Feature]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: object) -> object:
        return upgraded(stored)

    @model_validator(mode="after")
    def _labels_are_not_features(self) -> Self:
        for label in self.data.labels:
            if label in self.features:
                raise ValueError(f"{label!r} is a label and a feature; remove it from [features]")
        return self

    @model_validator(mode="after")
    def _one_way_to_train(self) -> Self:
        if not self.is_online:
            if self.online != OnlineOptions():
                raise ValueError("the `online` settings need --follow or a kafka:// source")
        elif len(self.data.train) != 1:
            raise ValueError(
                "online training reads one source; name one folder or one kafka:// URL"
            )
        elif self.data.valid:
            raise ValueError(
                "online training scores each row before it trains on it, and takes no --valid; "
                "`longtail evaluate` measures a run while it trains"
            )
        elif self.train.epochs not in (None, 1):
            raise ValueError("online training sees each row once; remove --epochs")
        return self

    @model_validator(mode="after")
    def _workable_on_ray(self) -> Self:
        if reason := next(conflicts(self), None):
            raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _workable_for_events(self) -> Self:
        data, train = self.data, self.train
        if not data.is_events:
            if isinstance(self.model, SASRecOptions):
                raise ValueError("sasrec learns each user's next item; remove --label")
            return self
        if not isinstance(self.model, SASRecOptions | DSSMOptions):
            raise ValueError(f"{self.model.name} needs --label; without one, use sasrec or dssm")
        given = {
            "--ignore history": not data.has_history,
            "--weight": data.weight,
            "data.group": data.group,
            "--ray": self.ray.address,
            "model.numbers": self.model.numbers,
            "model.negatives='labels'": getattr(self.model, "negatives", None) == "labels",
            "model.correct=false": not getattr(self.model, "correct", True),
            "tables.statistics": self.tables.statistics,
            "train.micro_batches": train.micro_batches > 1,
            "train.compile": train.compile,
            "train.precision": train.precision == "bfloat16",
        }
        if unfit := next(filter(given.get, given), None):
            raise ValueError(f"a next-item model, which has no --label, cannot take {unfit}")
        return self

    @property
    def is_retrieval(self) -> bool:
        """Whether the model learns to tell items from others, so that its scores only rank."""
        return self.data.is_events or getattr(self.model, "negatives", None) == "in_batch"

    @property
    def is_gated(self) -> bool:
        """Whether the run publishes a model that its labels or its events can judge."""
        return bool(self.publish.bundle) and (self.data.is_events or not self.is_retrieval)

    @property
    def is_online(self) -> bool:
        """Whether the training data has no end."""
        return self.online.follow or any(each.startswith("kafka://") for each in self.data.train)

    @property
    def names(self) -> set[str]:
        """All keys and strings in the sections that may name a feature."""
        return set(
            _texts(
                self.model_dump(mode="json", include={"model", "tables", "optimizer", "storage"})
            )
        )

    def written(self) -> dict[str, object]:
        """Returns the whole config as plain data, with defaults, and without unused sections."""
        used = {
            "online": self.is_online,
            "ray": self.ray.address,
            "publish": self.publish.bundle,
            "storage": self.storage != StorageOptions(),
        }
        idle = {name for name in used if not used[name]}
        return self.model_dump(mode="json", exclude_none=True, exclude=idle)

    def to_toml(self) -> str:
        """Returns the text of `config.toml`."""
        return tomli_w.dumps(self.written())


class ResolvedConfig(RunConfig):
    """A config with all that depends on the data filled in. Training from it repeats its run."""

    train: ResolvedTrainOptions

    @property
    def relearns(self) -> bool:
        """Whether each epoch after the first begins by unlearning some of the last."""
        return self.train.epochs > 1 and bool(self.optimizer.fade or self.tables.statistics)

    @property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(features=self.features)

    @property
    def context(self) -> ContextSpec:
        """What is looked up by a row's keys."""
        context = self.data.context
        kept = {c for name in self.texts for c in self.spec.columns_of(name)} if context else set()
        joins = tuple(
            join.model_copy(update={"keeps_text": not kept.isdisjoint(join.columns)})
            for join in context.joins
        )
        return context.model_copy(update={"joins": joins})

    @property
    def completion(self) -> Completion:
        """The way from the training data's rows to the model's features."""
        return Completion(self.spec, self.context, self.data.carried)

    @property
    def table_settings(self) -> dict[str, FeatureTable]:
        """The settings of each feature's table, for the features that have ids."""
        return {name: self.tables.of(owner) for name, owner in self.spec.owners.items()}

    @property
    def texts(self) -> list[str]:
        """The features whose tables keep the text of their ids."""
        listed = self.data.item if self.data.is_events else None
        return [n for n, table in self.table_settings.items() if table.keep_strings or n == listed]

    @property
    def tasks(self) -> list[Task]:
        """The model's tasks, one for each label."""
        data = self.data
        return [
            Task(name, True, *data.scales[name])
            if name in data.regression
            else Task(name, rate=data.rates.get(name), tempered=self.train.temper)
            for name in data.labels
        ]

    def build_model(self) -> Recommender:
        """Makes an untrained model."""
        spec, model = self.spec, self.model
        tables = self.tables.maker(spec, self.seed)
        if self.data.is_events:
            users = self.table_settings.get(user := str(self.data.user))
            return NextItemModel(
                spec,
                self.context,
                model,
                tables,
                learns_histories=not self.is_online,
                of_users=[name for name in getattr(model, "user", ()) if name != HISTORY],
                counted=[user] if users and users.evict.build() else [],
                negatives=model.negatives if isinstance(model, SASRecOptions) else 0,
            )
        if isinstance(model, DSSMOptions) and self.is_retrieval and model.correct:
            return InBatchModel(spec, model, tables, self.tasks)
        return Recommender(spec, model, tables, self.tasks)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(each)
