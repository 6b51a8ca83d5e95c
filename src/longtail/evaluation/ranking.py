"""How high a model ranks each user's next item in the whole catalogue, beside popularity."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import Doubles
from longtail.data.context.catalogue import Events
from longtail.run.results import Evaluation, LabelMetrics
from longtail.serving.retrieval.ranker import Ranker

KS = (10,)


def ranks_of(
    ranker: Ranker, events: Events, listed: NDArray[np.bool_] | None = None, k: int = 0
) -> Doubles:
    """Gives (B, 2): each event's rank from 1, by the model and by popularity.

    That of an item which the user has seen, or which the model lacks, is infinite.

    Args:
        listed: (items, 2), in which it marks those that are in anyone's top `k`.
    """
    places, ranks = ranker.shelf.items.whole.places, np.full((len(events.following), 2), np.inf)
    queries = ranker.queries(events.earlier, events.offsets, events.users)
    for row, (query, target) in enumerate(zip(queries, places(events.following), strict=True)):
        seen = places(query.seen)
        target = -1 if target in seen else int(target)
        for way, (rows, vector, _) in enumerate((query, ranker.popular(query.seen))):
            found = rows.whole.search(vector, k, seen, target=target)
            if listed is not None:
                listed[found.places, way] = True
            if target >= 0:
                ranks[row, way] = found.ahead + 1
    return ranks


def evaluation_of(
    item: str, ranks: Doubles, ks: Sequence[int] = KS, listed: NDArray[np.bool_] | None = None
) -> Evaluation:
    """Sums up what `ranks_of` gave."""
    if not len(ranks):
        return Evaluation(rows=0, metrics={})
    terms: dict[str, np.ndarray] = {}
    for k in sorted(set(ks)):
        terms |= {f"hit_rate@{k}": ranks <= k, f"ndcg@{k}": (ranks <= k) / np.log2(ranks + 1)}
    terms |= {"mrr": 1 / ranks} | ({} if listed is None else {"coverage": listed})
    own, popular = (
        {name: float(each[:, way].sum() / max(len(each), 1)) for name, each in terms.items()}
        for way in range(2)
    )
    return Evaluation(
        rows=len(ranks), metrics={item: LabelMetrics(ranking=own, popularity=popular)}
    )


def measure(
    ranker: Ranker,
    item: str,
    events: Iterable[Events],
    ks: Sequence[int] = KS,
    kept: list[Doubles] | None = None,
) -> Evaluation:
    """Measures a model on users' seen items and the next one. Adds its ranks to `kept`."""
    listed = np.zeros((len(ranker.shelf.items.whole.keys), 2), np.bool_)
    ranks = [np.empty((0, 2)), *(ranks_of(ranker, some, listed, min(ks)) for some in events)]
    if kept is not None:
        kept += [some[:, 0] for some in ranks]
    return evaluation_of(item, np.concatenate(ranks), ks, listed)
