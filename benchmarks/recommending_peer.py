"""One peer of `benchmarks.recommending`, in its own Python: `als|rectools FOLDER`. It prints JSON.

Each chooses its settings or its epoch on the validation file, and reads that file's events for the
test, as Longtail does. Its seconds are of the CPU, and of training alone.
"""

import copy
import itertools
import json
import sys
import time

import numpy as np
import pandas as pd
from scipy import sparse

K, SECONDS, MOST_FACTORS = 10, 540, 512


def figures(rows: pd.DataFrame, lists: pd.DataFrame) -> dict[str, float]:
    ranks = rows.merge(lists, on=["user_id", "item_id"])["rank"].to_numpy()
    return {
        "ndcg@10": (1 / np.log2(ranks + 1)).sum() / len(rows),
        "hit_rate@10": len(ranks) / len(rows),
    }


def als(train: pd.DataFrame, valid: pd.DataFrame, test: pd.DataFrame) -> dict[str, object]:
    from implicit.cpu.als import AlternatingLeastSquares

    shape = pd.concat([train, valid, test])[["user_id", "item_id"]].max() + 1

    def matrix(rows: pd.DataFrame) -> sparse.csr_matrix:
        ones = np.ones(len(rows), np.float32)
        return sparse.csr_matrix((ones, (rows.user_id, rows.item_id)), tuple(shape))

    def measured(model, rows: pd.DataFrame, past: pd.DataFrame, **options) -> dict[str, float]:
        users = rows.user_id.to_numpy()
        items = model.recommend(users, matrix(past)[users], K, **options)[0].ravel()
        ranks = np.tile(np.arange(1, K + 1), len(users))
        return figures(
            rows, pd.DataFrame({"user_id": users.repeat(K), "item_id": items, "rank": ranks})
        )

    def tried(factors: int, alpha: float, penalty: float):
        model = AlternatingLeastSquares(factors, penalty, alpha, num_threads=1, random_state=0)
        start = time.process_time()
        model.fit(matrix(train), show_progress=False)
        seconds = time.process_time() - start
        score = measured(model, valid[::3], train)["ndcg@10"]
        print(factors, alpha, penalty, score, seconds, file=sys.stderr)
        return score, (factors, alpha, penalty), seconds, model

    best = max(tried(64, *pair) for pair in itertools.product((2, 10, 50, 200), (10, 100)))
    while best[1][0] < MOST_FACTORS and (wider := tried(2 * best[1][0], *best[1][1:])) > best:
        best = wider
    _, settings, seconds, model = best
    found = measured(model, test, pd.concat([train, valid]), recalculate_user=True)
    return found | {"seconds": seconds, "settings": settings}


def rectools(train: pd.DataFrame, valid: pd.DataFrame, test: pd.DataFrame) -> dict[str, object]:
    """It pads to its length and scores every place, so a short one gives it the most epochs."""
    import torch
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    def dataset(rows: pd.DataFrame) -> Dataset:
        return Dataset.construct(
            rows.assign(weight=1, datetime=pd.to_datetime(rows.position, unit="s"))
        )

    torch.manual_seed(0)
    model = SASRecModel(n_factors=64, n_heads=1, session_max_len=10, loss="softmax")
    known, seconds, best = dataset(train), 0.0, (0.0,)
    while seconds < SECONDS:
        start = time.process_time()
        model.fit_partial(known, 2, 2)
        seconds += time.process_time() - start
        lists = model.recommend(valid.user_id[::3], known, K, filter_viewed=True)
        if (score := figures(valid[::3], lists)["ndcg@10"]) > best[0]:
            best = score, seconds, copy.deepcopy(model.lightning_model.state_dict())
        print(score, seconds, file=sys.stderr)
    model.lightning_model.load_state_dict(best[2])
    lists = model.recommend(test.user_id, dataset(pd.concat([train, valid])), K, filter_viewed=True)
    return figures(test, lists) | {"valid": best[0], "seconds": best[1]}


if __name__ == "__main__":
    parts = (
        pd.read_parquet(f"{sys.argv[2]}/{part}.parquet") for part in ("train", "valid", "test")
    )
    print(json.dumps({"als": als, "rectools": rectools}[sys.argv[1]](*parts)))
