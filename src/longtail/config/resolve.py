"""Fills in the settings that can be settled only once the data is known."""

import math
import warnings

from longtail.config.optimizer import Schedule
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.config.sections import ResolvedTrainOptions, TrainOptions
from longtail.cpus import cpu_flags
from longtail.data.batch import Batch
from longtail.data.context.spec import HISTORY, features_of
from longtail.data.options import DataOptions
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.models.custom import CustomOptions
from longtail.models.zoo import ModelOptions
from longtail.models.zoo.dssm import DSSMOptions
from longtail.models.zoo.sasrec import SASRecOptions
from longtail.wording import listed, suggest

_FADE = 0.007
_MOST_EPOCHS, _MOST_SAMPLES = 30, 20_000_000
_SMALLEST_BATCH, _USUAL_BATCH, _FEWEST_STEPS_PER_EPOCH = 128, 1024, 24
# A larger batch repeats more of its ids, and so is faster by the row. With half as many steps as
# this, one epoch lost up to 0.002 of AUC.
_LARGEST_BATCH, _FEWEST_LARGE_STEPS = 4096, 900
_STEPS_OF_PATIENCE, _MOST_PATIENCE = 250, 4
_LITTLE_EVIDENCE = 2000  # With less, noise often passes for a plateau while epochs still gain.
# What an epoch must add to the score to be worth the next, for each row past a small job's.
_GAIN_PER_ROW, _SMALL_JOB, _LARGE_JOB = 2e-10, 500_000, 3_000_000
_EVENTS_PER_STEP, _MOST_EVENTS, _MOST_EVENT_EPOCHS = 2048, 60_000_000, 100
_SPARSE = 50  # Events for each item.
_FEWEST_ROWS_TO_HALVE = 1_000_000  # A smaller job has little time to gain.
_CHECKS_PER_EPOCH, _FEWEST_STEPS_PER_CHECK, _MOST_STEPS_PER_CHECK = 4, 8, 10_000


def resolved(given: RunConfig, rows: int | None, evidence: float = math.inf) -> ResolvedConfig:
    """Completes a config whose features are known, for an epoch of about `rows` rows.

    Args:
        rows: None is for a source without an end.
        evidence: about how many validation rows have the rarest class of any label.
    """
    fade = given.optimizer.fade
    fade = (0 if given.optimizer.auto_shrink else _FADE) if fade is None else fade
    relearns = bool(fade or given.tables.statistics)
    train = _online(given.train) if rows is None else _fitted(given, rows, relearns, evidence)
    config = ResolvedConfig.model_construct(given.model_fields_set, **dict(given, train=train))
    _check_sections(config)
    steps = None if rows is None else train.epochs * math.ceil(rows / train.batch_size)
    schedule = _ended(config.optimizer.schedule, steps)
    optimizer = config.optimizer.model_copy(update={"fade": float(fade), "schedule": schedule})
    model = with_sides(config).resolved(config.spec, config.tasks)
    if config.data.is_events:
        _check_all_are_read(config, model)
    changes = {"model": model, "optimizer": optimizer, "data": _expecting(config)}
    return config.model_copy(update=changes)


def for_events(config: RunConfig, sequences: int, events: int, items: int) -> RunConfig:
    """Fits what is unset to a next-item model's data. Its batches are of sequences."""
    train, model = config.train, config.model
    wanted = min(_EVENTS_PER_STEP, events / _FEWEST_STEPS_PER_EPOCH)
    batch_size = train.batch_size or max(round(wanted * sequences / events), 2)
    fitted = {
        "batch_size": batch_size,
        "epochs": train.epochs or _within(round(_MOST_EVENTS / events), 1, _MOST_EVENT_EPOCHS),
        "validate_every": train.validate_every
        or _within(math.ceil(sequences / batch_size), 0, _MOST_STEPS_PER_CHECK),
        "patience": train.patience or _MOST_PATIENCE,
    }
    if isinstance(model, SASRecOptions) and model.dropout is None:
        model = model.model_copy(update={"dropout": 0.5 if events < _SPARSE * items else 0.2})
    return config.model_copy(update={"train": train.model_copy(update=fitted), "model": model})


def with_negatives(config: RunConfig, sample: Batch) -> RunConfig:
    """Gives two towers in-batch negatives, unless they are set, if the sample has no others."""
    model, labels = config.model, sample.labels
    is_open = isinstance(model, DSSMOptions) and "negatives" not in model.model_fields_set
    if is_open and labels.shape[1] == 1 and (labels == 1).all():
        model = model.model_copy(update={"negatives": "in_batch"})
    return config.model_copy(update={"model": model})


def with_sides(config: ResolvedConfig) -> ModelOptions:
    """Gives the item's tower, unless the sides are set, the item and all that is joined to it."""
    model, data, dim = config.model, config.data, config.tables.dim
    if not isinstance(model, DSSMOptions):
        return model
    if data.is_events or not model.hidden:
        if "vector_dim" in model.model_fields_set and model.vector_dim != dim:
            raise InvalidValueError(
                f"with no hidden layers or no label, model.vector_dim must be tables.dim, {dim}"
            )
        model = model.model_copy(update={"vector_dim": dim})
    if data.is_events:
        return model.model_copy(update=_sides_of_events(config, model))
    if not data.item or model.user or model.item:
        return model
    return model.model_copy(update={"item": features_of(data.item, config.spec, data.joined)})


def _sides_of_events(config: ResolvedConfig, model: DSSMOptions) -> dict[str, tuple[str, ...]]:
    """The user's id is read only if it is asked for. Beside a history, it is learned by heart."""
    data, user = config.data, str(config.data.user)
    of_item, of_user = (features_of(str(n), config.spec, data.joined) for n in (data.item, user))
    readable = (HISTORY, *(of_user if user in of_user else ()))
    if model.item and {*model.item} != {*of_item}:
        raise InvalidValueError(f"with no label, the item's tower reads {listed(of_item)}")
    for name in {*(model.user or ())} - {*readable}:
        raise InvalidValueError(
            f"model.user names {name!r}, which is not the history, the user or joined to the user; "
            + suggest(name, readable)
        )
    return {"item": of_item, "user": model.user or tuple(n for n in readable if n != user)}


def _expecting(config: ResolvedConfig) -> DataOptions:
    """Returns the data options, with no id expected of a table that may leave common ones out."""
    summaries = dict(config.data.summaries)
    for name, table in config.table_settings.items():
        if name in summaries and not table.keeps_common_ids:
            summaries[name] = summaries[name].model_copy(update={"common": 0, "lasting": 0})
    return config.data.with_summaries(summaries)


def _batch_size(config: RunConfig, rows: int) -> int:
    def giving(steps: int) -> int:
        return 1 << int(math.log2(max(rows / steps, 1)))

    usual = _within(giving(_FEWEST_STEPS_PER_EPOCH), _SMALLEST_BATCH, _USUAL_BATCH)
    if config.is_retrieval:  # Each row is scored against all the others.
        return usual
    return _within(giving(_FEWEST_LARGE_STEPS), usual, _LARGEST_BATCH)


def _precision(config: RunConfig, rows: int) -> str:
    """Chooses bfloat16 for a large job on fused layers, if this CPU has instructions for it."""
    train, here = config.train, not config.ray.address
    fused = not (train.compile or isinstance(config.model, CustomOptions))
    suits = (
        here
        and fused
        and not config.data.is_events
        and train.device == "cpu"
        and rows >= _FEWEST_ROWS_TO_HALVE
    )
    return "bfloat16" if suits and cpu_flags() & {"avx512_bf16", "amx_bf16"} else "float32"


def _fitted(config: RunConfig, rows: int, relearns: bool, evidence: float) -> ResolvedTrainOptions:
    given = config.train
    batch_size = given.batch_size or _batch_size(config, rows)
    steps = math.ceil(rows / batch_size)
    epochs = given.epochs or _within(round(_MOST_SAMPLES / rows), 1, _MOST_EPOCHS)
    share = math.ceil(steps / _CHECKS_PER_EPOCH)
    usual = _within(share, _FEWEST_STEPS_PER_CHECK, _MOST_STEPS_PER_CHECK)
    # Within an epoch that relearns, the model is not yet whole.
    every = given.validate_every or (steps if relearns and epochs > 1 else usual)
    gain = _GAIN_PER_ROW * (_within(rows, _SMALL_JOB, _LARGE_JOB) - _SMALL_JOB)
    gain *= epochs > 1 and every == steps
    fitted = {
        "epochs": epochs,
        "min_gain": round(gain, 5) if given.min_gain is None else given.min_gain,
        "batch_size": batch_size,
        "precision": given.precision or _precision(config, rows),
        "validate_every": every,
        # An epoch's worth at least, so that noise never cuts the first pass short.
        "patience": given.patience or max(math.ceil(steps / every), _patience(every, evidence)),
    }
    return ResolvedTrainOptions.model_validate(dict(given) | fitted)


def _patience(every: int, evidence: float) -> int:
    if evidence < _LITTLE_EVIDENCE:
        return _MOST_PATIENCE
    return min(math.ceil(_STEPS_OF_PATIENCE / every), _MOST_PATIENCE)


def _online(given: TrainOptions) -> ResolvedTrainOptions:
    batch_size, precision = given.batch_size or _USUAL_BATCH, given.precision or "float32"
    fitted = {"epochs": 1, "batch_size": batch_size, "precision": precision}
    return ResolvedTrainOptions.model_validate(dict(given) | fitted)


def _ended(schedule: Schedule, steps: int | None) -> Schedule:
    if not schedule.ends or schedule.steps:
        return schedule
    if steps is None:
        raise InvalidValueError(
            f"online training has no last step for a {schedule.kind} schedule to end at; "
            "set optimizer.schedule.steps"
        )
    if steps <= schedule.warmup:
        raise InvalidValueError(
            f"the run has about {steps:,} steps, all within the warmup of {schedule.warmup:,}; "
            "lower optimizer.schedule.warmup"
        )
    return schedule.model_copy(update={"steps": steps})


def _within(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _check_all_are_read(config: ResolvedConfig, model: ModelOptions) -> None:
    data, of_user = config.data, getattr(model, "user", ())
    read = {HISTORY, data.user, *features_of(str(data.item), config.spec, data.joined), *of_user}
    if others := [name for name in config.features if name not in read]:
        reads = "model.user, the items" if of_user else "the users' items"
        raise InvalidValueError(
            f"{model.name} reads only {reads}, and what is joined to those, so it has no use for "
            f"{listed(others)}; leave out that --join or --only"
        )


def _check_sections(config: ResolvedConfig) -> None:
    """Refuses sections for unknown features, and for features that share another's table."""
    # A warm start may inherit sections for unknown features, so it only warns of those.
    parts = {"tables": list(config.tables.features), "optimizer": list(config.optimizer.features)}
    for part, sections in parts.items():
        for name in sections:
            if name in config.features or name in config.data.ignore:
                continue
            message = f"{part}.features names {name!r}, which is not a feature"
            if not config.warm_start:
                raise InvalidValueError(f"{message}; {suggest(name, config.features)}")
            warnings.warn(f"{message}; that section has no effect", LongtailWarning, stacklevel=2)
    for name, owner in config.spec.owners.items():
        if name in config.tables.features and config.tables.of(name) != config.tables.of(owner):
            raise InvalidValueError(
                f"{name!r} shares the table of {owner!r}, so it has no settings of its own; "
                f"move tables.features.{name} to tables.features.{owner}"
            )
        if name != owner and name in config.optimizer.features:
            raise InvalidValueError(
                f"{name!r} shares the table of {owner!r}, and a table has one optimizer; "
                f"move optimizer.features.{name} to optimizer.features.{owner}"
            )
