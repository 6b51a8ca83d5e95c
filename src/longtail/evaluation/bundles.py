"""A bundle's metrics on labelled data. It needs no torch."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.layout import Layout
from longtail.cpus import cores
from longtail.data.batch import Batch
from longtail.data.encoding import encoded, targets_in
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.recall import KS
from longtail.evaluation.scorer import matching_of
from longtail.files import PathLike
from longtail.run.results import Evaluation
from longtail.serving.follower import Follower
from longtail.serving.routes import Route
from longtail.serving.stores.tiers import Storage


def evaluate_bundle(
    path: PathLike,
    data: Sequence[Any],
    *,
    group_by: str | None = None,
    ks: Sequence[int] = KS,
    skip_bad_rows: bool = False,
    version: int | None = None,
    storage: Storage = None,
) -> Evaluation:
    """As a run's, by its weights and groups if the data has them."""
    with closing(Follower(path, version=version, storage=storage, threads=cores())) as follower:
        model, layout = follower.current, follower.current.layout
        targets = layout.targets
        if not targets.labels:
            raise InvalidValueError(
                f"{path} came from lt.export and has no labels; measure what `predict` gives"
            )
        source = Source(data, layout.reading, skip_bad_rows=skip_bad_rows)
        targets = targets_in(source, targets, group_by).as_they_come()
        route = Route(layout, list(layout.outputs), whole=True)
        with Evaluator(targets.labels, targets.regression, ks=ks) as evaluator:
            for batch in encoded(source, layout.spec, targets, matching=matching_of(model)):
                outputs = model.score_encoded(batch, route)
                scores = np.stack([outputs.pop(label) for label in targets.labels], axis=1)
                evaluator.add(scores, batch, logits=False)
                if outputs:
                    users, items = outputs["user_vector"], outputs["item_vector"]
                    evaluator.add_towers(
                        users,
                        items,
                        _items(model.routes.to(("item_vector",)), layout, batch),
                        batch,
                    )
            result = evaluator.result()
    if not result.rows:
        raise InvalidValueError(f"{source} has no rows; there is nothing to evaluate")
    return result


def _items(tower: Route, layout: Layout, batch: Batch) -> NDArray[np.uint64]:
    keyed = [i for i, name in enumerate(layout.spec.keyed) if name in tower.features]
    spans = [span for name, span in layout.spec.number_slices.items() if name in tower.features]
    return batch.hashes(keyed, batch.numbers[:, :0], *(batch.numbers[:, span] for span in spans))
