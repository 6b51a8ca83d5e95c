"""Data that has an end: its training batches, epoch by epoch, and its validation rows."""

import dataclasses
import functools
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from longtail.config.resolve import resolved, with_negatives
from longtail.config.resume import with_first_choices
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.config.statistics import with_statistics
from longtail.data import holdout
from longtail.data.batch import Batch
from longtail.data.census import Sketch
from longtail.data.chunk import Chunk
from longtail.data.context.completion import Completion
from longtail.data.context.store import ContextStore
from longtail.data.encoding import targets_in
from longtail.data.epochs import Epochs, Survey, with_cache
from longtail.data.features import Checked
from longtail.data.holdout import Holdout, Learned
from longtail.data.inference.infer import Inference, resolve
from longtail.data.inference.joining import Joining
from longtail.data.inference.labels import with_rates
from longtail.data.options import DataOptions
from longtail.data.shuffle import RowCache, drawn
from longtail.data.source import Data, Source
from longtail.errors import InvalidValueError
from longtail.models.history import HistoryOptions
from longtail.run.fingerprints import Fingerprint, of_files, of_frames
from longtail.run.folder import RunFolder
from longtail.run.start import RunStart, Split
from longtail.table.ranks import ALONE, Ranks
from longtail.training.inputs import split as splits
from longtail.training.inputs.context import Replay, side_tables
from longtail.training.inputs.lineage import Lineage, learned_by
from longtail.training.inputs.split import Say
from longtail.training.launcher import Launch, check_same
from longtail.urls import redacted

_RESIDENT_ROWS = holdout.MOST_ROWS  # The most validation rows that stay in memory between checks.
_VALIDATION_BATCH = 8192


class Dataset:
    """Opens a config's files and resolves the config against them, which takes a pass.

    Args:
        earlier: the config of the run that a warm start begins from.
        learned: the rows that this run has learned from.
        split: of the same run before it stopped. `config` then has its features and data.
        folder: of that run, if it is to go on.
        train, valid: frames or sources to read in place of the config's files.
        join: frames for the side tables that have no path.
        say: is told of data that is left out.
        ranks: which all have the same config and files, and divide their parsing.
    """

    config: ResolvedConfig
    _replay: Replay
    _lineage = Lineage()
    _caches = True  # Whether this process keeps the encoded rows, where the config asks for that.
    _completes = True  # Whether rows get what is looked up by their keys.

    def __init__(
        self,
        config: RunConfig,
        earlier: ResolvedConfig | None = None,
        learned: Learned | None = None,
        split: Split | None = None,
        folder: RunFolder | None = None,
        *,
        train: Data = None,
        valid: Data = None,
        join: Sequence[Data] = (),
        say: Say = lambda _: None,
        ranks: Ranks = ALONE,
    ) -> None:
        _check_not_a_share(config.data.valid)
        self._asked, self._frames, self.learned = config, (train, valid), learned
        self._ranks = ranks
        self.found: Inference | None = None
        self.files: dict[str, Fingerprint] = {}
        self._open(config.data)
        if split is None:
            tables = list(side_tables(config, earlier, join, say))
            self.split, self.config = self._settled(self._decide(earlier, tables, say))
            self._replay.remember(*filter(None, (self._source, self._valid)))
        else:
            share = 0 if self._valid else config.data.holdout
            self.split = split if split.rows else splits.at_random(self._all, share)
            self.config = resolved(config, self.split.rows)
            if folder:
                self._replay = ranks.run_on_all(lambda: Replay.resume(self.config, folder))
                self._arrange(self.split)

    @classmethod
    def start(cls, config: RunConfig, source: ResolvedConfig | None, launch: Launch) -> Self:
        lineage, frames = Lineage.of(config, source), launch.frames._asdict()
        with ThreadPoolExecutor(1) as pool:  # Inference leaves a core idle.
            hashed = pool.submit(of_files, config)
            if (ranks := launch.ranks).size > 1:
                check_same(ranks, config, ranks.run_on_all(hashed.result))
            data = cls(
                config, source, lineage.learned, **frames, say=launch.progress.say, ranks=ranks
            )
        data.check_validation()
        data._lineage = lineage
        data.files = hashed.result() | dict(of_frames(data.config, launch.frames))
        return data

    @classmethod
    def resume(cls, config: RunConfig, start: RunStart, launch: Launch) -> Self:
        folder, source = launch.folder, start.source
        changes = start.changed_data(config, launch.frames)
        folder.refuse_changes("data that has since changed", changes)
        sketch = folder.read_sketches().get("source") if start.split.only_new else None
        learned = learned_by(folder, source, sketch) if source and sketch else None
        config = with_first_choices(start.config, config)
        going_on, frames = None if folder.finished else folder, launch.frames._asdict()
        return cls(config, None, learned, start.split, going_on, **frames, ranks=launch.ranks)

    @property
    def store(self) -> ContextStore:
        return self._replay.store

    def save_context(self, folder: RunFolder) -> None:
        self._replay.save(folder)

    def _open(self, data: DataOptions) -> None:
        self._all = _opened(data, self._frames[0], data.train) or data.open(())
        self._valid = _opened(data, self._frames[1], data.valid)
        for source in filter(None, (self._all, self._valid)):
            source.ranks = self._ranks if source.files == source.names else ALONE  # No frames.

    def _decide(self, earlier: ResolvedConfig | None, tables: Sequence[Joining], say: Say) -> Split:
        """Infers the features, and then passes over the data until no row is read twice."""
        copies = splits.named_twice(self._all, self._valid, say)
        found = self._infer(self._all.without(copies) if copies else self._all, earlier, tables)
        if self.learned and not all(map(found.source.find, self.learned.columns)):
            self.learned = None
        if self._valid:
            _check_columns(self._valid, self._valid_plan.columns)
            learned = self.learned
            can_tell = learned and all(map(self._valid.find, learned.columns))
            split = Split(
                all_old=bool(learned and can_tell and splits.has_learned(learned, self._valid))
            )
        else:
            split = splits.held_out(found, self.learned)
        self._replay = self._ranks.run_on_all(
            lambda: Replay.start(self.config, found.sides, earlier)
        )
        changes: dict[str, Any] = {"copies": tuple(copies)}
        while changes:
            self._arrange(split := split.model_copy(update=changes))
            if split.has_valid or split.overlapping:
                break
            names, overlapping, has_valid = splits.repeats(self._train, self._validation, say)
            more = tuple(map(self._all.names.index, names))
            changes = {"copies": split.copies + more} if more else {}
            if not more and (overlapping or has_valid):
                changes = {"overlapping": tuple(overlapping), "has_valid": has_valid}
        if split.has_valid:
            splits.check_some_are_left(self.survey().rows)
        return split.model_copy(update={"rows": max(self.survey().rows, 1)})

    def _settled(self, split: Split) -> tuple[Split, ResolvedConfig]:
        survey, data = self.survey(), self.config.data
        rows = self._valid.estimate_rows() if self._valid else survey.held.rows
        means = zip(data.labels, survey.means, strict=True)
        shares = [min(mean, 1 - mean) for label, mean in means if label not in data.regression]
        return split, resolved(self._asked, split.rows, rows * min(shares, default=1))

    def _infer(
        self, source: Source, earlier: RunConfig | None, tables: Sequence[Joining]
    ) -> Inference:
        config = self._asked
        found = self.found = resolve(
            config.data,
            source,
            config.features,
            earlier.features if earlier else None,
            optional=earlier.data.columns if earlier else (),
            needed=config.names,
            tables=tables,
            attends=isinstance(config.model, HistoryOptions),
        )
        data = with_rates(found.options, found.sample) if config.train.calibrate else found.options
        if self._valid and data.time and not self._valid.find(data.time):
            if data.has_history:
                raise InvalidValueError(
                    f"{self._valid} has no column {data.time!r}, so its rows' histories cannot be "
                    "told; add it, or leave out --valid"
                )
            data = data.model_copy(update={"time": False})
        rows = source.estimate_rows() + (self._valid.estimate_rows() if self._valid else 0)
        data = with_cache(data, found.sample, rows)
        config = config.model_copy(update={"features": found.spec.features, "data": data})
        self._asked = with_statistics(with_negatives(config, found.sample), found.sample, earlier)
        # With an estimate for now, so that the config's mistakes are reported before the pass.
        self.config = resolved(self._asked, max(source.estimate_rows(), 1))
        if data.reading != config.data.reading and (data.default_decimal == "," or source.found):
            self._open(data)
        return found

    def _arrange(self, split: Split) -> None:
        config, data, spec = self.config, self.config.data, (plan := self.config.completion).spec
        self._source = self._all.without(split.copies) if split.copies else self._all
        compared = data.targets.model_copy(update={"weight": None, "group": None})
        holdout_rule = Holdout(
            split.share,
            config.seed,
            split.since,
            self.learned if split.only_new else None,
            splits.rows_to_drop(split, self._source, self._valid, spec, compared),
            split.by_features,
        )
        cache = self._caches and bool(data.cache)
        self._train = Epochs(
            self._source,
            spec,
            data.targets,
            config.texts,
            data.shuffle_rows,
            cache,
            data.prefetch,
            holdout_rule,
            self._replay.completing(plan, self._source) if self._completes else None,
        )
        if plan.clock:  # Its rows see the events of these inputs.
            vars(self).pop("_validation", None)

    def epoch(self, number: int, skip: int = 0) -> Generator[Batch]:
        """Yields an epoch's batches after the first `skip`. The seed and `number` set the order.

        They are made ahead on other threads, which stop when the generator is closed.
        """
        size, seed = self.config.train.batch_size, (self.config.seed, number)
        return self._train.batches(size, seed, skip, in_step=True)

    def survey(self) -> Survey:
        """Returns the findings of a pass over the training data."""
        return self._train.survey()

    def met_again(self) -> Iterable[Batch]:
        again = self._lineage.may_meet(self._source, self.split.rows)
        return self.epoch(1) if again else ()

    def sketches(self) -> dict[str, Sketch]:
        """Returns sketches of the run's rows, and of its warm start's if resuming needs them."""
        own, learned = self.survey().census.sketch, self.learned
        found = self._lineage.sketches(own, self._train.spec, self._train.targets)
        return found | ({"source": learned.sketch} if learned and self.split.only_new else {})

    def validation(self) -> Iterable[Batch]:
        """Returns the rows of the validation files, or else those held out of training."""
        if self._validation and self._is_large:
            return self._validation.batches(_VALIDATION_BATCH, ())
        return self._in_memory

    def raw_validation(self, columns: Sequence[str]) -> Iterator[tuple[Chunk, Checked]]:
        """Yields raw and encoded chunks that include the validation rows, with any of `columns`."""
        rows = self._validation or self._train
        read = [*rows.spec.columns, *rows.targets.columns, *filter(rows.source.find, columns)]
        for chunk in rows.source.chunks(list(dict.fromkeys(read))):
            if len(batch := (checked := rows.spec.encode_good(chunk, rows.targets)).batch):
                yield (
                    chunk,
                    checked._replace(batch=rows.complete(batch) if rows.complete else batch),
                )

    def held_out(self) -> Iterator[Batch]:
        """Yields all the rows that were held out, shuffled, as training batches."""
        seed = (self.config.seed, 0)
        return drawn(self._held.windows(seed), self.config.train.batch_size, seed)

    def describe_validation(self) -> str:
        """Says which rows the run validates on, in words that can follow their number."""
        data, split = self.config.data, self.split
        if self._valid:
            rows = redacted(f"rows of {self._valid}")
        elif split.since is None:
            rows = "rows held out at random"
        else:
            span = holdout.times_of(self._in_memory[0], data.time_format)
            which = "as the latest" if split.share == 1 else "at random from the latest"
            rows = f"rows held out {which} by {data.time} ({span})"
        if split.all_old:
            return f"{rows}, which the warm start has learned already, so the figures are too good"
        return rows + ", and new to the warm start" * split.only_new

    def check_validation(self) -> None:
        """Raises if there are no validation rows, now and not a quarter of an epoch later."""
        if next(iter(self.validation()), None) is not None:
            return
        if self._valid:
            raise InvalidValueError(f"{self._valid} has no rows; there is nothing to validate on")
        raise InvalidValueError(f"{self._source} has too few rows to hold some out; pass --valid")

    @functools.cached_property
    def _is_large(self) -> bool:
        return bool(self._valid and self._valid.estimate_rows() > _RESIDENT_ROWS)

    @functools.cached_property
    def _validation(self) -> Epochs | None:
        if not self._valid:
            return None
        data, targets = self.config.data, targets_in(self._valid, self.config.data.targets)
        cache = not self._is_large or (self._caches and bool(data.cache))
        plan = self._valid_plan
        complete = (
            self._replay.completing(plan, self._source, self._valid) if self._completes else None
        )
        return Epochs(
            self._valid, plan.spec, targets, (), 0, cache, data.prefetch, complete=complete
        )

    @functools.cached_property
    def _valid_plan(self) -> Completion:
        assert self._valid
        context = self.config.context
        return Completion(self.config.spec, context, context.carried(self._valid.find))

    @functools.cached_property
    def _held(self) -> RowCache:
        return self.survey().held

    @functools.cached_property
    def _in_memory(self) -> list[Batch]:
        """The validation rows that stay in memory: an even sample, if too many are held out."""
        if self._validation:
            parts = list(self._validation.batches(_VALIDATION_BATCH, ()))
        else:
            parts = self._held.sample(self.config.seed)
        return [dataclasses.replace(Batch.concatenate(parts), texts=None)] if parts else []


def _check_not_a_share(valid: Sequence[str]) -> None:
    for path in valid:
        name = os.path.basename(path)
        if re.fullmatch(r"0?\.[0-9]+", name) and "://" not in path and not os.path.exists(path):
            raise InvalidValueError(
                f"--valid takes data, not a share of rows; say --set data.holdout={float(name)}"
            )


def _check_columns(valid: Source, columns: Sequence[str]) -> None:
    for column in columns:
        try:
            valid.require([column])
        except InvalidValueError as error:
            raise InvalidValueError(
                f"{error}\nThe training data has it, and it is read as a feature; to train "
                f"without it, pass --ignore {column!r}"
            ) from None


def _opened(options: DataOptions, given: Data, paths: tuple[str, ...]) -> Source | None:
    if isinstance(given, Source):
        return given
    if given is None or (isinstance(given, list | tuple) and not given):
        given = paths or None
    return None if given is None else options.open(given)
