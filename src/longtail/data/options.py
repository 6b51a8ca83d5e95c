"""The `[data]` section of a run's config."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PrivateAttr,
    model_validator,
)

from longtail.data.context.spec import HISTORY, ContextSpec, History, Join, SideTable
from longtail.data.features.summaries import Summaries
from longtail.data.features.targets import Targets
from longtail.data.formats.options import Reading
from longtail.data.source import Data, Source
from longtail.settings import Completed, Fitted, Free, Location


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Names = Annotated[tuple[str, ...], _ONE_OR_MANY]
_Paths = Annotated[tuple[Location, ...], _ONE_OR_MANY]
_Value = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class DataOptions(Reading):
    """Where the rows come from, how to read them, and which columns are not features.

    `Targets` explains its own keys.

    Attributes:
        scales: the mean and standard deviation of each regression label.
        rates: the share of ones of each binary label.
        time: False for data that has no order, and None to infer it.
        join: the side tables, and `joined` what the model reads of each.
        user, item: the columns that the history is made from, unless `history` is ignored.
        ride_along: the item's joined ids that get a list beside the history. By default they are
            its first four, for a model that attends to histories.
        carried: the columns that could be looked up, but that the log has itself.
        unused: the data's columns that nothing reads.
        cache: settled when the data is first seen, since the order of the rows depends on it.
    """

    needs_labels: ClassVar[bool] = True

    train: _Paths = ()
    valid: _Paths = ()
    labels: _Names = ()
    regression: Completed[_Names] = ()
    scales: Completed[dict[str, tuple[float, PositiveFloat]]] = Field(default_factory=dict)
    rates: Completed[dict[str, Annotated[float, Field(gt=0, lt=1)]]] = Field(default_factory=dict)
    positive: dict[str, _Value] = Field(default_factory=dict)
    weight: str | None = None
    weight_unit: Fitted[PositiveFloat | None] = None
    limits: Fitted[dict[str, tuple[float, float]]] = Field(default_factory=dict)
    group: str | None = None
    time: Fitted[str | Literal[False] | None] = None
    time_format: Fitted[str | None] = None
    per_file: Completed[_Names] = ()
    ignore: _Names = ()
    only: _Names = ()
    join: Annotated[tuple[SideTable, ...], _ONE_OR_MANY] = ()
    joined: Completed[tuple[Join, ...]] = ()
    user: str | None = None
    item: str | None = None
    ride_along: Fitted[_Names | None] = None
    carried: Completed[_Names] = ()
    unused: Completed[_Names] = ()
    skip_bad_rows: Free[bool] = False
    holdout: float = Field(default=0.1, gt=0, lt=1)
    shuffle_rows: NonNegativeInt = 262_144
    cache: Fitted[bool | None] = None
    prefetch: Free[NonNegativeInt] = 8
    _summaries: Summaries = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.needs_labels and not self.labels and not (self.user or self.item):
            raise ValueError(
                "no label was given; name its column with --label, or to learn each user's next "
                "item, name --user and --item"
            )
        for label in self.labels:
            if self.labels.count(label) > 1 or label in self.ignore:
                raise ValueError(f"the label {label!r} is also ignored or repeated; name it once")
            if label in self.regression and label in self.positive:
                raise ValueError(f"{label!r} is a regression label, so it has no positive value")
        for name in (*self.regression, *self.positive):
            if name not in self.labels:
                raise ValueError(f"{name!r} is not a label; name it with --label too")
        if (self.user is None) != (self.item is None) or (self.user and self.user == self.item):
            raise ValueError("--user and --item go together, and name two different columns")
        if taken := {self.user, self.item} & {*self.labels, self.weight or ""}:
            raise ValueError(f"{taken.pop()!r} is a label or the weight, so it is no user or item")
        return self

    @property
    def is_events(self) -> bool:
        """Whether each row is only an event, so that there is the next item to learn."""
        return self.needs_labels and not self.labels

    @property
    def has_history(self) -> bool:
        return self.user is not None and HISTORY not in self.ignore

    @property
    def context(self) -> ContextSpec:
        """What is looked up by a row's keys, once the options are completed."""
        history = None
        if self.has_history and self.user and self.item and self.time:
            history = History(
                user=self.user,
                item=self.item,
                time=self.time,
                time_format=self.time_format,
                ride_along=self.ride_along or (),
            )
        return ContextSpec(joins=self.joined, history=history, catalogue=self.is_events)

    @property
    def targets(self) -> Targets:
        """The columns that go into a batch besides the features."""
        values = {name: getattr(self, name) for name in Targets.model_fields if name != "subsecond"}
        values["time"] = self.time or None
        return Targets(**values, subsecond=self.has_history)

    @property
    def columns(self) -> set[str]:
        """Those that it names, other than the labels."""
        return {*self.ignore, *self.only, *self.targets.columns} - {*self.labels}

    @property
    def reading(self) -> Reading:
        """The settings that say how to read a file."""
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})

    @property
    def summaries(self) -> Summaries:
        """What each feature was like in the data. They go with the options, but are no setting."""
        return self._summaries

    def with_summaries(self, summaries: Summaries) -> Self:
        options = self.model_copy()
        options._summaries = summaries
        return options

    def open(self, data: Data) -> Source:
        """Opens data as a source that is read as the training data is."""
        return Source(data, self.reading, skip_bad_rows=self.skip_bad_rows)
