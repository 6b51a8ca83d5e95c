"""The `[train]`, `[online]` and `[publish]` sections of a run config."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from longtail.settings import Free, Kept, Place, Settings

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def _interval(value: object) -> int | str:
    found = re.fullmatch(r"([0-9]+)|([0-9]+(?:\.[0-9]+)?)[smh]", str(value))
    if not found or not float(found[1] or found[2]):
        raise ValueError(f"{value!r} is not an interval; give steps (500) or a time (30s, 5m, 1h)")
    return int(found[1]) if found[1] else found[0]


def _seconds(value: object) -> float:
    if not (found := re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)([smh]?)", str(value))):
        raise ValueError(f"{value!r} is not a time; give seconds (0.5), or a unit (30s, 5m, 1h)")
    return float(found[1]) * _SECONDS[found[2] or "s"]


def _device(value: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", value):
        raise ValueError(f"{value!r} is not a device; give cpu, cuda or cuda:N")
    return value


_Time = Annotated[float, BeforeValidator(_seconds)]


class TrainOptions(Settings):
    """The `[train]` section: the steps, when to save, and when to give up (see `EarlyStopping`).

    What is None is fitted when the config is resolved against the data. Under
    torchrun, `timeout` is the most seconds that a rank waits for another.
    """

    epochs: Kept[PositiveInt | None] = None
    batch_size: Kept[Annotated[int, Field(ge=2)] | None] = None
    micro_batches: Free[PositiveInt] = 1
    device: Free[Annotated[str, AfterValidator(_device)]] = "cpu"
    precision: Kept[Literal["float32", "bfloat16"] | None] = None
    compile: Free[bool | None] = None  # Stored runs have None, which is false.
    validate_every: Kept[PositiveInt | None] = None
    patience: Kept[PositiveInt | None] = None
    min_gain: Kept[NonNegativeFloat | None] = None
    lr_cuts: int = Field(default=1, ge=0)
    lr_cut_factor: float = Field(default=0.2, gt=0, lt=1)
    average: Kept[bool] = True
    calibrate: Kept[bool] = True
    temper: Kept[bool] = True
    learn_held_out: Kept[bool] = True
    checkpoint_every: Free[Annotated[int | str, BeforeValidator(_interval)]] = "60s"
    tensorboard: Free[bool] = True
    timeout: Free[float] = Field(default=600, gt=0)

    def checkpoint_due(self, steps: int, seconds: float) -> bool:
        """Whether a checkpoint is due, this many steps and seconds after the last one."""
        every = self.checkpoint_every
        return steps >= every if isinstance(every, int) else seconds >= _seconds(every)


class ResolvedTrainOptions(TrainOptions):
    """The `[train]` section once it has been fitted to the data."""

    epochs: PositiveInt
    batch_size: Annotated[int, Field(ge=2)]


class OnlineOptions(Settings):
    """The `[online]` section, for training on a source that has no end.

    Attributes:
        follow: whether the training data is folders that grow. A Kafka topic needs no flag.
        start: where a new run begins: with the oldest rows, or with those that come after it.
        wait: how long the first row of a batch waits for others.
        stop_when_idle: save and return once no row has come for this long.
        kafka_config: a file of librdkafka's properties, which may be secret.
    """

    follow: bool = False
    start: Literal["earliest", "latest"] = "earliest"
    wait: Free[_Time] = 0.25
    stop_when_idle: Free[_Time | None] = None
    kafka_config: Free[Place | None] = None


class PublishOptions(Settings):
    """Where to publish the model while it trains, how often, and in what form.

    Attributes:
        dense: what the network's large layers multiply in, as for `export --dense`.
        anyway: publish even a version that the gate would hold back.
        from_last_good: an online run whose model is held back resumes with its last good one.
    """

    bundle: Place | None = None
    every: _Time | None = None
    quantize: Literal["int8", "float16"] | None = None
    dense: Literal["float32", "bfloat16", "int8"] = "float32"
    anyway: bool = False
    from_last_good: bool = False

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.bundle is None and (self.every is not None or self.quantize):
            raise ValueError("--publish-every and --quantize need --publish BUNDLE")
        if self.bundle is None and self.dense != "float32":
            raise ValueError("publish.dense needs --publish BUNDLE")
        if self.bundle is None and (self.anyway or self.from_last_good):
            raise ValueError("--publish-anyway and --from-last-good need --publish BUNDLE")
        return self
