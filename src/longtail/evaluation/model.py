"""Runs a torch model on batches to score or measure it, on one rank or several."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.evaluation import ranking
from longtail.evaluation.evaluator import Evaluator, probabilities
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.run.results import Evaluation
from longtail.serving.retrieval.ranker import Ranker
from longtail.serving.retrieval.shelf import Shelf
from longtail.table.discovery import ranks_for

_BATCH_SIZE = 2048


def logits_of(model: Recommender, rows: Batch) -> NDArray[np.float32]:
    """Computes (B, T) logits, or values for regression labels. An id with no row reads as zeros."""
    return np.concatenate([_run(model, batch)["logits"] for batch in rows.split(_BATCH_SIZE)])


def as_scores(model: Recommender, logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turns (B, T) logits into probabilities. Regression labels' values stay as they are."""
    regression = [task.regression for task in model.schema.tasks]
    return np.where(regression, logits, probabilities(logits))


def evaluate(model: Recommender, batches: Iterable[Batch], queries: int) -> Evaluation:
    """Measures each label on the batches. Two towers' recall ranks for at most `queries` rows."""
    if isinstance(model, NextItemModel):
        return ranking.measure(ranker_of(model), model.item, map(model.events_of, batches))
    with evaluator_for(model, queries=queries) as evaluator:
        measure(model, batches, evaluator)
        return evaluator.result()


def ranker_of(model: NextItemModel) -> Ranker:
    """Makes a ranker of the model as it is now."""
    return Ranker(Shelf.of(*model.catalogue()), model.encode, model.length)


def measure(model: Recommender, batches: Iterable[Batch], evaluator: Evaluator) -> None:
    """Adds the model's scores, and any towers' vectors, to an evaluator."""
    for batch in (batch for rows in batches for batch in rows.split(_BATCH_SIZE)):
        outputs = _run(model, batch)
        evaluator.add(outputs["logits"], batch)
        if model.net._towers:
            evaluator.add_towers(outputs["user"], outputs["item"], model.item_ids(batch), batch)


def evaluator_for(model: Recommender, **options: Any) -> Evaluator:
    """Makes an empty evaluator for this model's labels."""
    tasks = model.schema.tasks
    regression = [task.name for task in tasks if task.regression]
    return Evaluator([task.name for task in tasks], regression, **options)


def _run(model: Recommender, batch: Batch) -> dict[str, NDArray[np.float32]]:
    """Computes the logits and any towers' vectors. Each rank does a slice, and gets the whole."""
    if (ranks := ranks_for(model)).size == 1:
        outputs = _outputs(model, batch)
    else:
        part = batch[slice(*(len(batch) * (ranks.rank + n) // ranks.size for n in (0, 1)))]
        own = safetensors.numpy.save(_outputs(model, part) if len(part) else {})
        parts = list(
            filter(None, map(safetensors.numpy.load, ranks.all_to_all([own] * ranks.size)))
        )
        outputs = {name: np.concatenate([one[name] for one in parts]) for name in parts[0]}
    if not np.isfinite(outputs["logits"]).all():
        raise InvalidValueError("the model's scores are not finite; train with a lower lr")
    return outputs


@torch.no_grad()
def _outputs(model: Recommender, batch: Batch) -> dict[str, NDArray[np.float32]]:
    if model.training:
        model.eval()
    outputs = model.outputs(model.look_up(batch, fuse=True))
    tensors = {side: getattr(outputs, side) for side in model.net._towers}
    tensors["logits"] = model.net._logits(outputs)
    return {name: tensor.contiguous().cpu().numpy() for name, tensor in tensors.items()}
