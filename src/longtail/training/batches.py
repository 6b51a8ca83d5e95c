"""The trainer's reader, for people who write their own loop."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from longtail.data.batch import Batch
from longtail.data.epochs import Epochs, with_cache
from longtail.data.features import Feature, FeatureSpec
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Data
from longtail.errors import InvalidValueError
from longtail.nn.jagged import Jagged
from longtail.settings import Settings, checked
from longtail.table import checks

_FOR_THE_TRAINER = ("train", "valid", "holdout", "labels", "time", "join", "user", "item")


class Example(NamedTuple):
    """One batch of B rows, as tensors.

    Attributes:
        bags: the keys of the features in `spec.keyed`; None if there are none.
        numbers: (B, `spec.width`) float32.
        labels: (B, labels) float32.
        weights: (B,) float32, from the `weight` column, or None.
        groups: (B,) int64, from the `group` column, or None.
    """

    bags: Jagged | None
    numbers: Tensor
    labels: Tensor
    weights: Tensor | None
    groups: Tensor | None


class _Given(Settings):
    features: dict[str, Feature]


class _Options(DataOptions):
    needs_labels = False


class Batches(IterableDataset[Example]):
    """Reads, encodes and shuffles on background threads, and yields an `Example` for each batch.

    Args:
        data: paths, folders, globs or URLs; Arrow tables; pandas or Polars frames.
        features: some features as in a config, the rest being inferred; or another's `spec`.
        keep_strings: carry the text of ids, for tables that keep it.
        shard: (rank, ranks); by default those of torch.distributed. Each rank gets as many batches
            as the others, so up to `ranks - 1` are left out of a pass.
        options: as in a config's `[data]`, such as `ignore`, `weight` or `skip_bad_rows`.

    Attributes:
        spec: the features.
        reasons: why each has its kind.
    """

    def __init__(
        self,
        data: Data,
        *,
        label: str | Sequence[str] = (),
        batch_size: int = 1024,
        shuffle: bool = True,
        seed: int = 0,
        features: FeatureSpec | Mapping[str, Any] | None = None,
        keep_strings: bool = False,
        shard: tuple[int, int] | None = None,
        **options: Any,
    ) -> None:
        if refused := [name for name in options if name in _FOR_THE_TRAINER]:
            raise InvalidValueError(f"lt.Batches takes no {refused[0]!r}; pass data and label")
        self._batch_size = checks.integer("batch_size", batch_size, 1)
        self._seed, self._shard = checks.integer("seed", seed, 0), _checked_shard(shard)
        as_given = {"time": False, "weight_unit": 1.0, "limits": {}}
        settings = checked(_Options, labels=label, **as_given | options)
        source, complete = settings.open(data), isinstance(features, FeatureSpec)
        given = (
            features
            if isinstance(features, FeatureSpec)
            else checked(_Given, features=features or {})
        )
        inference = resolve(settings, source, given.features, complete=complete)
        self.spec, self.reasons = inference.spec, inference.reasons
        found, source, sample = inference.options, inference.source, inference.sample
        if not shuffle:
            found = found.model_copy(update={"shuffle_rows": 0})
        found = with_cache(found, sample, source.estimate_rows())
        texts = self.spec.keyed if keep_strings else []
        self._epochs = Epochs(
            source,
            self.spec,
            found.targets,
            texts,
            found.shuffle_rows,
            bool(found.cache),
            found.prefetch,
        )
        self._epochs.prepare()  # Now, so that forked workers share the cache.
        self._position = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the next pass's order, and leave out its first `skip` batches, as when resuming.

        Each pass moves on to the next epoch by itself, except in a DataLoader's workers.
        """
        position = checks.integer("epoch", epoch, 0), checks.integer("skip", skip, 0)
        self._position.copy_(torch.tensor(position))

    def __iter__(self) -> Iterator[Example]:
        (epoch, skip), (rank, ranks) = self._position.tolist(), self._shard or _own_shard()
        worker = get_worker_info()
        if worker is None:
            self.set_epoch(epoch + 1)

        def own(batches: Iterator[Batch]) -> Iterator[Batch]:
            mine = (turn[rank] for turn in zip(*[batches] * ranks, strict=False))
            return itertools.islice(mine, worker.id, None, worker.num_workers) if worker else mine

        batches = self._epochs.batches(self._batch_size, (self._seed, epoch), skip * ranks, own)
        return map(self._example, batches)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles it without the cache, which a spawned process has to make for itself."""
        epochs = dataclasses.replace(self._epochs, _cached=None, _survey=None)
        return vars(self) | {"_epochs": epochs, "_shard": self._shard or _own_shard()}

    def _example(self, batch: Batch) -> Example:
        keyed = self.spec.keyed
        bags = Jagged.from_batch(keyed, batch) if keyed else None
        if bags is not None:
            bags._raw = batch.texts
        weights, groups = (
            a if a is None else torch.from_numpy(a) for a in (batch.sample_weights, batch.groups)
        )
        return Example(
            bags, torch.from_numpy(batch.numbers), torch.from_numpy(batch.labels), weights, groups
        )


def _own_shard() -> tuple[int, int]:
    """Returns this process's (rank, ranks) in torch.distributed, or (0, 1)."""
    # Asked at each pass: a model needs the `spec`, so `shard` often starts the group later.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _checked_shard(shard: tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    if (
        not isinstance(shard, tuple | list)
        or len(shard) != 2
        or shard[0] not in range(checks.integer("ranks", shard[1], 1))
    ):
        raise InvalidValueError(
            f"shard must be (rank, ranks) with 0 <= rank < ranks, not {shard!r}"
        )
    return checks.integer("rank", shard[0], 0), shard[1]
