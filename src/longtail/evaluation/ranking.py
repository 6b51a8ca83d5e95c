"""How high a model ranks each user's next item in the whole catalogue, beside popularity."""

from collections.abc import Iterable, Sequence

import numpy as np

from longtail.data.batch import Ints
from longtail.run.results import Evaluation, LabelMetrics
from longtail.serving.retrieval.ranker import Query, Ranker
from longtail.table.keys import KeyArray

KS = (10,)


class _Ranks:
    """Sums the metrics. An item that the user has seen, or that the model lacks, is a miss."""

    def __init__(self, items: int, ks: Sequence[int]) -> None:
        self._ks, self._listed = np.array(sorted(set(ks))), np.zeros(items, np.bool_)
        self._hits, self._gains, self._reciprocal = (
            np.zeros(len(self._ks)),
            np.zeros(len(self._ks)),
            0.0,
        )

    def add(self, query: Query, target: int) -> None:
        target = -1 if target in query.seen else target
        found = query.rows.search(query.vector, self._ks[0], query.seen, target=target)
        self._listed[found.places] = True
        if target >= 0:
            self._hits += (hit := found.ahead < self._ks)
            self._gains += hit / np.log2(found.ahead + 2)
            self._reciprocal += 1 / (found.ahead + 1)

    def result(self, rows: int) -> dict[str, float]:
        sums = {"hit_rate": self._hits, "ndcg": self._gains}
        figures = {
            f"{name}@{k}": each[n] for n, k in enumerate(self._ks) for name, each in sums.items()
        }
        means = {
            name: float(total / rows)
            for name, total in (figures | {"mrr": self._reciprocal}).items()
        }
        return means | {"coverage": float(self._listed.sum() / max(len(self._listed), 1))}


def measure(
    ranker: Ranker,
    item: str,
    events: Iterable[tuple[KeyArray, Ints, KeyArray]],
    ks: Sequence[int] = KS,
) -> Evaluation:
    """Measures a model on users' seen items, with their offsets, and the item that came next."""
    own, popular = (_Ranks(len(ranker.shelf.items.keys), ks) for _ in range(2))
    rows = 0
    for seen, offsets, following in events:
        targets = ranker.shelf.items.places(following).tolist()
        for query, target in zip(ranker.queries(seen, offsets), targets, strict=True):
            own.add(query, target)
            popular.add(ranker.popular(query.seen), target)
        rows += len(targets)
    if not rows:
        return Evaluation(rows=0, metrics={})
    metrics = LabelMetrics(ranking=own.result(rows), popularity=popular.result(rows))
    return Evaluation(rows=rows, metrics={item: metrics})
