"""A run's data: its features, its training batches epoch by epoch, and its validation rows."""

import functools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping

from longtail.data.batch import Batch
from longtail.data.features import Feature
from longtail.data.infer import infer_features
from longtail.data.source import Source
from longtail.data.stream import encoded, shuffled, split_off
from longtail.errors import InvalidValueError
from longtail.training.config import RunConfig
from longtail.training.resolve import resolved

_RESIDENT_ROWS = 100_000  # The most validation rows that stay in memory between checks.


class Dataset:
    """Opens a config's files and resolves the config against them.

    Args:
        inherited: fitted features, for those of the columns that have one.
        held_out: what `held_out()` gave before on the same files, to save a pass over them.

    Attributes:
        config: the given config, with the features and the validation interval filled in.
        reasons: why each feature has its kind.
        estimated_rows: roughly how many rows an epoch has.
    """

    def __init__(
        self,
        config: RunConfig,
        inherited: Mapping[str, Feature] | None = None,
        held_out: Batch | None = None,
    ) -> None:
        data, self._held_out = config.data, held_out
        self._train = Source(data.train, data.format)
        self._valid = Source(data.valid, data.format) if data.valid else None
        self._valid_rows = self._valid.estimate_rows() if self._valid else 0
        spec, self.reasons = infer_features(
            self._train, data.labels, data.ignore, config.features, inherited
        )
        rows = max(self._train.estimate_rows(), 1)
        self._held_share = 0 if self._valid else min(data.holdout, _RESIDENT_ROWS / rows)
        self.estimated_rows = math.ceil(rows * (1 - self._held_share))
        config = config.model_copy(update={"features": spec.features})
        self.config = resolved(config, self.estimated_rows)

    def epoch(self, number: int, skip: int = 0) -> Generator[Batch, None, None]:
        """The training batches after the first `skip`. The seed and `number` decide the order."""
        texts = [name for name in self.config.features if self.config.tables.of(name).keep_strings]
        batches = encoded(self._train, self.config.spec, self.config.data.labels, texts)
        if self._held_share:
            batches = split_off(batches, self._held_share, self.config.seed, held=False)
        yield from shuffled(
            batches,
            batch_size=self.config.train.batch_size or 0,
            buffer_rows=self.config.data.shuffle_rows,
            seed=(self.config.seed, number),
            skip=skip,
        )

    def validation(self) -> Iterable[Batch]:
        """The rows of the validation files, or else those held out of training."""
        if self._valid and self._valid_rows > _RESIDENT_ROWS:
            return self._encoded(self._valid)
        return self._validation_in_memory

    def held_out(self) -> Batch | None:
        """The rows that are kept from training, unless there are validation files."""
        return None if self._valid else self._validation_in_memory[0]

    @functools.cached_property
    def _validation_in_memory(self) -> list[Batch]:
        if self._valid:
            return list(self._encoded(self._valid))
        if self._held_out:
            return [self._held_out]
        rows = self._encoded(self._train)
        parts = list(split_off(rows, self._held_share, self.config.seed, held=True))
        return [Batch.concatenate(parts)] if parts else []

    def _encoded(self, source: Source) -> Iterator[Batch]:
        return encoded(source, self.config.spec, self.config.data.labels)

    def check_validation(self) -> None:
        """Fail now, not a quarter of an epoch into the run."""
        if next(iter(self.validation()), None) is not None:
            return
        if self._valid:
            raise InvalidValueError(f"{self._valid} has no rows; there is nothing to validate on")
        raise InvalidValueError(f"{self._train} has too few rows to hold some out; pass --valid")
