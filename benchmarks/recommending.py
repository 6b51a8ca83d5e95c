"""Next-item quality beside popularity, and the speed of a search.

`python -m benchmarks.recommending [search] [quality]`.
"""

import sys
import tempfile
import time

import numpy as np
import torch

import longtail as lt
from benchmarks import public
from benchmarks.harness import interleave, print_table
from longtail.bundle.rows import TableShape
from longtail.serving.retrieval.shelf import SortedRows

ITEMS, DIM, K = 1_000_000, 64, 10
SETS = ("beauty_events", "ml1m_events")


def search() -> None:
    torch.set_num_threads(1)
    rng, hidden = np.random.default_rng(0), np.empty(0, np.int64)
    vectors, queries = (rng.standard_normal((n, DIM), np.float32) for n in (ITEMS, 60))
    matrix = torch.from_numpy(vectors)
    contenders = {"`torch.mv`, `topk`": lambda n: matrix.mv(torch.from_numpy(queries[n])).topk(K)}
    for encoding in ("float32", "int8"):
        shape = TableShape(name="", dim=DIM, encoding=encoding)
        rows = SortedRows.of(shape, np.arange(ITEMS), vectors)
        plain = np.argsort(-rows.vectors(rows.keys) @ queries[0])[:K]
        assert (rows.search(queries[0], K, hidden).places == plain).all()
        contenders[encoding] = lambda n, rows=rows: rows.search(queries[n], K, hidden)
    times = interleave(contenders, rounds=6, turn=10)
    peer = next(iter(times.values()))
    rows = [[name, f"{ms:.1f}", f"{peer / ms:.1f}x"] for name, ms in times.items()]
    print_table(f"The top {K} of {ITEMS:,} items, on one thread", ["", "ms", "speed"], rows)


def quality() -> None:
    rows = []
    for name in filter(public.at_hand, SETS):
        paths, start = public.files(name), time.perf_counter()
        roles = {"user": "user_id", "item": "item_id", "time": "position"}
        with tempfile.TemporaryDirectory() as out:
            run = lt.train(paths["train"], valid=paths["valid"], out=out, **roles)
            minutes, found = (time.perf_counter() - start) / 60, run.evaluate(paths["test"])
        figures = found["metrics"]["item_id"], found["popularity"]
        shown = [f"{one['hit_rate@10']:.4f} / {one['ndcg@10']:.4f}" for one in figures]
        rows.append([name, *shown, f"{minutes:.0f}"])
    print_table("Hit rate and NDCG at 10", ["set", "`sasrec`", "popularity", "minutes"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("search", "quality"):
        {"search": search, "quality": quality}[part]()
