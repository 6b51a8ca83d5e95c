"""Measures what the report says of a model: its columns, weak segments and recommendations."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from longtail.data import holdout
from longtail.data.batch import Batch
from longtail.data.chunk import Chunk
from longtail.data.context import catalogue
from longtail.data.features import Id
from longtail.data.source import Data
from longtail.evaluation.importance import added_losses, even_sample, features_of_columns
from longtail.evaluation.model import as_scores, logits_of, ranker_of
from longtail.evaluation.runs import side_chunks
from longtail.evaluation.scored import Scored, by_label
from longtail.evaluation.values import Texts, empty_text, features_by_column, id_text, texts_in
from longtail.evaluation.weak_segments import Weak, weakest
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.serving.retrieval.retriever import Retriever
from longtail.training.inputs import TrainingData
from longtail.training.inputs.dataset import Dataset
from longtail.training.step.local import LocalBackend

_EFFORT = 64  # Times the root of the samples trained on, it is how many rows are scored.
_MOST_ROWS, _FEWEST_ROWS = 10_000, 200
_COLUMNS, _SEGMENTS, _USERS, _ITEMS = 8, 5, 5, 5  # The most that are shown.
_CANDIDATES = 50


class Recommended(NamedTuple):
    """A user's id if its text is known, the latest items, newest first, and the top items."""

    user: str | None
    latest: list[catalogue.Name]
    top: list[catalogue.Name]


def measure(
    data: Dataset, backend: LocalBackend, samples: int, frames: Sequence[Data]
) -> dict[str, Any]:
    """Gives the findings on a sample of the validation rows, as JSON. All ranks must call it.

    Args:
        samples: how many rows the run has trained on, which bounds the work.
        frames: the side tables that have no path.
    """
    config, model, ends = data.config, backend.model, list[Batch]()
    if config.data.is_events:
        return {}

    def noting_times(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if batch.times is not None and np.isfinite(batch.times).any():
                extremes = np.nanargmin(batch.times), np.nanargmax(batch.times)
                ends.append(batch.take(np.array(extremes)))
            yield batch

    def score(rows: Batch) -> dict[str, Scored]:
        backend.storage.enforce_budget()
        part = as_scores(model, logits_of(model, rows)), rows.labels, rows.sample_weights
        return by_label([part], config.data.labels, config.data.regression)

    spec, budget = config.spec, int(_EFFORT * math.sqrt(samples))
    columns = features_of_columns(spec, config.context)
    count = budget // len(columns)
    rows = even_sample(noting_times(data.validation()), min(max(count, budget // 4), _MOST_ROWS))
    found: dict[str, Any] = {"segmented": 0, "shuffled": 0, "columns": len(columns)}
    if ends and data.split.since is None:  # Else the state tells it already.
        found["span"] = holdout.times_of(Batch.concatenate(ends), config.data.time_format)
    if len(rows) < _FEWEST_ROWS:
        return found
    with torch.random.fork_rng(devices=[]):  # A user's own network may draw numbers.
        scored = score(rows)
        if count >= _FEWEST_ROWS:
            before = {label: one.take(slice(count)) for label, one in scored.items()}
            losses = added_losses(score, rows[:count], before, spec, columns)
            found["importance"] = {
                label: [(column, one) for column, one in of.items() if one["low"] > 0][:_COLUMNS]
                for label, of in losses.items()
            }
            found["shuffled"] = min(count, len(rows))

    def segments() -> dict[str, list[Weak]]:
        weak = weakest(spec, rows, scored).items()
        return {n: [_named(one, data, frames) for one in of[:_SEGMENTS]] for n, of in weak}

    found |= {"segmented": len(rows), "segments": backend.ranks.run_on_leader(segments)}
    return dict(json.loads(json.dumps(found, allow_nan=False)))


def _named(weak: Weak, data: Dataset, frames: Sequence[Data]) -> Weak:
    """Puts words in place of a key. A segment's id is common, so the first rows will have it."""
    config, (column, value) = data.config, weak[:2]
    feature = config.features[name := features_by_column(config.spec)[column]]
    if isinstance(value, str) or not isinstance(feature, Id):
        return weak
    texts: Texts = {}
    if (key := feature.usual if value is None else value) is not False and not id_text(key, texts):
        own = column in config.completion.columns
        chunks = _raw(data) if own else side_chunks(config, data.store, column, frames)
        texts = texts_in(itertools.islice(chunks, 1), name, feature)
    if value is None:
        return weak._replace(value=empty_text(feature, texts))
    return weak._replace(value=id_text(value, texts) or "one common id")


def _raw(data: Dataset) -> Iterator[Chunk]:
    return (chunk for chunk, _ in data.raw_validation(()))


def recommendations(data: TrainingData, model: Recommender) -> list[Recommended]:
    """Gives a next-item model's top items for a few users, as `longtail recommend` would."""
    config, store = data.config, data.store
    if not (isinstance(model, NextItemModel) and store.histories and store.catalogue):
        return []
    texts: Texts = {}
    if isinstance(data, Dataset):
        texts = texts_in(itertools.islice(_raw(data), 1), str(config.data.user), Id())
    users = np.array(list(texts), np.int64) if texts else np.sort(store.histories.keys())
    if not len(users):
        return []
    users = np.random.default_rng(0).choice(users, min(len(users), _CANDIDATES), replace=False)
    retriever = Retriever(ranker_of(model), config.spec, config.context, store.stores)
    seen, offsets = retriever.seen(users, np.arange(len(users) + 1))
    chosen = np.argsort(-np.diff(offsets).clip(max=_ITEMS), kind="stable")[:_USERS]
    tops = retriever.recommend_all(users[chosen], np.arange(len(chosen) + 1), _ITEMS, False)
    latest = (seen[offsets[n] : offsets[n + 1]][::-1][:_ITEMS].copy() for n in chosen)
    return [
        Recommended(id_text(user, texts), catalogue.names(store.catalogue.table, own), top.items)
        for user, own, top in zip(users[chosen].tolist(), latest, tops, strict=True)
    ]
