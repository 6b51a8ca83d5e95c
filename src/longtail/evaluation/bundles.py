"""Scores files with a bundle. It needs no torch."""

import functools
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.layout import Vectors
from longtail.cpus import cores
from longtail.data.batch import Batch, Floats
from longtail.evaluation.evaluator import Evaluator
from longtail.evaluation.scorer import Scorer, Scores
from longtail.files import PathLike
from longtail.serving.feeding import Feeder
from longtail.serving.follower import Follower
from longtail.serving.retrieval.retriever import Retriever
from longtail.serving.routes import Route
from longtail.serving.stores.tiers import Storage
from longtail.table.keys import KeyArray

_ROWS = 8192


class BundleScorer(Scorer):
    """Scores with one version of a bundle, by default the newest.

    The data needs only the columns that the wanted outputs read.

    Args:
        threads: For one run of the network, and by default all cores. `predict` scores as many
            parts of the data at once as that leaves cores for.
    """

    def __init__(
        self,
        path: PathLike,
        version: int | None = None,
        storage: Storage = None,
        threads: int | None = None,
    ) -> None:
        threads = threads or cores()
        self._at_once = cores() // threads
        self._follower = Follower(path, version=version, storage=storage, threads=threads)
        self._path, self._version = path, self._follower.current
        self.trained_rows = self._version.manifest.origin.rows
        layout = self._version.layout
        read = layout.spec, layout.reading, layout.targets, layout.summaries
        super().__init__(*read, layout.context, self._version.stores)

    def __str__(self) -> str:
        return str(self._path)

    @property
    def retriever(self) -> Retriever:
        return self._version.retriever

    def close(self) -> None:
        self._follower.close()

    def _choose(self, outputs: tuple[str, ...]) -> tuple[tuple[str, ...], Collection[str]]:
        outputs = outputs or self._version.routes.defaults
        return outputs, self._version.routes.to(outputs).features

    def scores(self, batch: Batch) -> Floats:
        parts = (self._version.score_encoded(rows, self._to_labels) for rows in batch.split(_ROWS))
        return np.concatenate([np.stack([one[n] for n in self.labels], axis=1) for one in parts])

    @functools.cached_property
    def _to_labels(self) -> Route:
        return Route(self._version.layout, list(self.labels), whole=True)

    def _score(self, batch: Batch, outputs: tuple[str, ...]) -> Scores:
        return self._version.score_encoded(batch, self._version.routes.to(outputs))

    def _measure(self, batches: Iterable[Batch], evaluator: Evaluator) -> None:
        layout = self._version.layout
        route = Route(layout, list(layout.outputs), whole=True)
        for batch in batches:
            outputs = self._version.score_encoded(batch, route)
            scores = np.stack([outputs.pop(label) for label in layout.targets.labels], axis=1)
            evaluator.add(scores, batch, logits=False)
            if outputs:
                users, items = outputs["user_vector"], outputs["item_vector"]
                evaluator.add_towers(users, items, self._item_ids(batch), batch)

    def _item_ids(self, batch: Batch) -> NDArray[np.uint64]:
        spec, tower = self.spec, self._version.routes.to(("item_vector",))
        keyed = [i for i, name in enumerate(spec.keyed) if name in tower.features]
        spans = [span for name, span in spec.number_slices.items() if name in tower.features]
        return batch.hashes(
            keyed, batch.numbers[:, :0], *(batch.numbers[:, span] for span in spans)
        )

    def _known(self, feature: str, keys: KeyArray) -> NDArray[np.bool_]:
        version, layout = self._version, self._version.layout
        tensors = (tensor for network in layout.networks for tensor in network.tensors.values())
        every = (
            each for tensor in tensors if isinstance(tensor, Vectors) for each in tensor.lookups
        )
        lookups = tuple(lookup for lookup in every if lookup.feature == feature)
        if not lookups or not len(keys):
            return np.ones(len(keys), np.bool_)
        rows = np.empty((len(keys), sum(map(layout.dim_of, lookups))), np.float32)
        feeder = Feeder(
            layout, {"rows": Vectors(lookups=lookups, shape=rows.shape[1:])}, (feature,)
        )
        nothing = np.empty((len(keys), 0), np.float32)
        batch = Batch(keys, np.arange(len(keys) + 1), nothing, nothing)
        feeder.fill(batch, version.view, {"rows": rows}, None)
        return np.asarray(rows.any(axis=1))
