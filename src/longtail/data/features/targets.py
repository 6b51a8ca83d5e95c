"""What a row says besides its features: labels, a weight, a group and a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat

from longtail._core import features as core
from longtail.data.kinds import NO_LIMITS, Position
from longtail.settings import Settings

NO_GROUP = np.iinfo(np.int64).min


class Targets(Settings):
    """The names of the columns that fill a batch besides the features.

    Attributes:
        labels: in the order of `Batch.labels`. Each is binary unless it is in `regression`.
        positive: for a binary label, the value that counts as 1; any other then counts as 0.
        weight: fills `Batch.sample_weights`, once divided by `weight_unit`.
        limits: for the weight and regression labels, the range beyond which a row is bad.
        time: fills `Batch.times`. `time_format` is a timestamp's, or else "number".
        subsecond: whether a timestamp keeps its microseconds, as a history needs.
        group: a column of ids that fills `Batch.groups`. Rows that have none share `NO_GROUP`.
        per_file: columns that have one value in each file, and so do not tell events apart.
    """

    labels: tuple[str, ...] = ()
    regression: tuple[str, ...] = ()
    positive: dict[str, str] = Field(default_factory=dict)
    weight: str | None = None
    group: str | None = None
    weight_unit: PositiveFloat | None = None
    limits: dict[str, tuple[float, float]] = Field(default_factory=dict)
    time: str | None = None
    time_format: str | None = None
    subsecond: bool = False
    per_file: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash((self.labels, self.regression, self.weight, self.group, self.time))

    @property
    def columns(self) -> list[str]:
        """The raw columns that are read."""
        named = (*self.labels, self.weight, self.group, self.time)
        return list(dict.fromkeys(name for name in named if name is not None))

    def as_they_come(self) -> "Targets":
        """Drops the limits, weight unit and time, for test data."""
        # Its values may be in other units, and cannot spoil a model.
        return self.model_copy(update={"limits": {}, "weight_unit": None, "time": None})

    def timed_by(self, clock: "Targets") -> "Targets":
        """Reads the time as `clock` does."""
        return self.model_copy(
            update=clock.model_dump(include={"time", "time_format", "subsecond"})
        )

    def compile(self, position: Position) -> Iterator[core.Feature]:
        for name in self.labels:
            if name in self.regression:
                yield core.value(position(name), True, True, self.limits.get(name, NO_LIMITS))
            else:
                yield core.label(position(name), self.positive.get(name))
        if self.weight is not None:
            yield core.value(
                position(self.weight), True, False, self.limits.get(self.weight, NO_LIMITS)
            )
        if self.time is not None:
            format = None if self.time_format == "number" else self.time_format or ""
            yield core.exact(position(self.time), format, "")
        if self.group is not None:
            yield core.id(position(self.group), None, False, None)

    def fields(self, encoded: tuple[Any, ...], rows: int) -> dict[str, Any]:
        """Turns the output of the compiled targets into a batch's fields."""
        keys, offsets, numbers = encoded[:3]
        shared = np.zeros(rows, np.intp) if len(numbers) != rows else slice(None)
        fields = {"labels": np.ascontiguousarray(numbers[shared, : len(self.labels)])}
        if self.weight is not None:
            fields["sample_weights"] = numbers[shared, -1] / np.float32(self.weight_unit or 1)
        if self.time is not None:
            times = keys[: len(numbers)].view(np.float64)[shared]
            exact = self.subsecond or self.time_format == "number"
            fields["times"] = times if exact else np.floor(times)
            keys, offsets = keys[len(numbers) :], offsets[len(numbers) :]
        if self.group is not None:
            groups = np.full(len(numbers), NO_GROUP)
            groups[offsets[1:] > offsets[:-1]] = keys
            fields["groups"] = groups[shared]
        return fields
