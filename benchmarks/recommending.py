"""Next-item quality beside popularity and two peers, and the speed of finding items.

`python -m benchmarks.recommending [search] [index] [http] [live] [quality]`. PEERS_PYTHON names a
Python with `rectools[torch]`, which brings implicit, and `pyarrow<22`. LONGTAIL_BENCH_BEFORE names
the `longtail` command that answers `/predict`.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow import csv

import longtail as lt
from benchmarks import public, serving, traffic
from benchmarks.harness import BEFORE, interleave, print_table
from longtail.bundle.rows import TableShape, encode
from longtail.serving.retrieval.index import SEARCHES
from longtail.serving.retrieval.rows import SortedRows
from longtail.serving.retrieval.shelf import Layers

ITEMS, MANY_ITEMS, DIM, K = 1_000_000, 10_000_000, 64, 10
SETS = ("beauty_events", "ml1m_events")
ROLES = {"user": "user_id", "item": "item_id", "time": "position"}
NONE = np.empty(0, np.int64)


def search() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    vectors, queries = (rng.standard_normal((n, DIM), np.float32) for n in (ITEMS, 60))
    matrix = torch.from_numpy(vectors)
    contenders = {"`torch.mv`, `topk`": lambda n: matrix.mv(torch.from_numpy(queries[n])).topk(K)}
    for encoding in ("float32", "int8"):
        shape = TableShape(name="", dim=DIM, encoding=encoding)
        rows = SortedRows.of(shape, np.arange(ITEMS), vectors)
        plain = np.argsort(-rows.vectors(rows.keys) @ queries[0])[:K]
        assert (rows.search(queries[0], K, NONE).places == plain).all()
        contenders[encoding] = lambda n, rows=rows: rows.search(queries[n], K, NONE)
    times = interleave(contenders, rounds=6, turn=10)
    peer = next(iter(times.values()))
    rows = [[name, f"{ms:.1f}", f"{peer / ms:.1f}x"] for name, ms in times.items()]
    print_table(f"The top {K} of {ITEMS:,} items, on one thread", ["", "ms", "speed"], rows)


def index() -> None:
    """Each item is one of a model's, moved by noise of half its length. The users are its own."""
    if not public.at_hand(SETS[0]):
        return
    with tempfile.TemporaryDirectory() as out:
        retriever = fit(SETS[0], out, model="dssm", epochs=3)._trained.retriever
    users = pq.read_table(public.files(SETS[0])["test"])["user_id"][
        : SEARCHES + 200
    ].combine_chunks()
    users = users.to_numpy().astype(np.int64)
    seen = retriever.seen(users, np.arange(len(users) + 1))
    queries = [query.vector for query in retriever.ranker.queries(*seen, users)]
    real, rng = retriever.ranker.shelf.items.whole, np.random.default_rng(0)
    shape = TableShape(name="", dim=DIM, encoding="int8")
    rows = SortedRows(
        shape, np.arange(MANY_ITEMS), np.empty((MANY_ITEMS, shape.row_bytes), np.uint8)
    )
    for places in rows.in_blocks():
        vectors = real.vectors(rng.integers(len(real.keys), size=len(places)))
        spread = 0.5 * vectors.std(axis=1, keepdims=True)
        rows.data[places] = encode(
            shape, vectors + spread * rng.standard_normal(vectors.shape, np.float32)
        )
    layers = Layers.of(rows)
    for query in queries[:SEARCHES]:
        layers.search(query, K, NONE, None, exact=False)
    start = time.process_time()
    layers._layers[0].part.index.builder.join()
    seconds, table, lists = time.process_time() - start, [], {}
    for name, exact in {"Scan": True, "faiss": False}.items():
        start = time.process_time()
        lists[name] = [layers.search(one, K, NONE, None, exact)[0] for one in queries[SEARCHES:]]
        each = 1000 * (time.process_time() - start) / len(lists[name])
        recall = np.mean([np.isin(*pair) for pair in zip(lists["Scan"], lists[name], strict=True)])
        table.append([name, f"{each:.1f}", f"{recall:.3f}", f"{seconds * (not exact):.0f}"])
    print_table(
        f"The top {K} of {MANY_ITEMS:,} items in int8",
        ["", "CPU ms", "recall", "to build, s"],
        table,
    )


def http() -> None:
    """Beside DeepFM's `/predict` of one user's 100 candidates, with few columns and with many."""
    if not all(map(public.at_hand, (SETS[0], "amazon_beauty", "criteo"))):
        return
    command = [BEFORE] if BEFORE else traffic.LONGTAIL
    names = ["label", *serving.NUMBERS, *serving.IDS]
    options = csv.ReadOptions(column_names=names), csv.ParseOptions(delimiter="\t")
    logs = {
        "Beauty's 5 columns": (
            pq.read_table(public.files("amazon_beauty")["test"])[:5000],
            ["user_id", "item_history", "category_history"],
        ),
        "Criteo's 39": (csv.read_csv(public.files("criteo")["test"], *options), serving.USER),
    }
    users = pq.read_table(public.files(SETS[0])["test"])["user_id"].to_pylist()
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as servers:

        def sender(bundle: str, requests: list[bytes], **options):
            server = servers.enter_context(traffic.serving(f"{out}/{bundle}", **options))
            connection = functools.cache(
                lambda: traffic.Connection(server.port)
            )  # Not till needed.
            return lambda number: connection()(requests[number])

        fit(SETS[0], f"{out}/run", epochs=1).export(f"{out}/next")
        asked = [traffic.post("/recommend", json.dumps({"user": one}).encode()) for one in users]
        contenders = {"`/recommend`": sender("next", asked)}
        for n, (title, (log, shared)) in enumerate(logs.items()):
            pq.write_table(log, f"{out}/{n}.parquet")
            for line in (
                f"train {n}.parquet --label label --epochs 1 --out {n}",
                f"export {n} --out b{n}",
            ):
                subprocess.run([*command, *line.split()], cwd=out, check=True, capture_output=True)
            rows = log.drop_columns("label").to_pydict().items()
            each = (
                {k: v[i : i + (1 if k in shared else 100)] for k, v in rows} for i in range(2000)
            )
            asked = list(map(traffic.rows_request, each))
            contenders[f"`/predict`, {title}"] = sender(f"b{n}", asked, command=command)
        times = interleave(contenders, rounds=20, turn=100)
    print_table("One connection", ["", "median ms"], [[n, f"{ms:.2f}"] for n, ms in times.items()])


def live() -> None:
    """Seconds from a file with a user's event on a new item until the server knows both."""
    if not public.at_hand(SETS[0]):
        return
    events, delays = pq.read_table(public.files(SETS[0])["valid"]), []
    roles = [word for role, column in ROLES.items() for word in (f"--{role}", column)]
    with tempfile.TemporaryDirectory() as out:
        fit(SETS[0], f"{out}/run", epochs=1)
        (inbox := Path(out, "inbox")).mkdir()
        pq.write_table(events[:100], inbox / "first.parquet")
        flags = ["--follow", "--warm-start", f"{out}/run", "--publish", bundle := Path(out, "b")]
        with traffic.running("train", inbox, *roles, *flags, "--out", f"{out}/online") as trainer:
            while not list(bundle.glob("*/manifest.json")):
                assert trainer.poll() is None, "the trainer has failed"
                time.sleep(0.1)
            with traffic.serving(bundle) as server:
                ask = traffic.Connection(server.port)

                def items(**request: object) -> list[object]:
                    body = json.dumps(request).encode()
                    return json.loads(ask(traffic.post("/recommend", body)))["items"]

                for number, event in enumerate(events[100:110].to_pylist()):
                    user, item = event["user_id"], 10**9 + number
                    event |= {"item_id": item, "position": event["position"] + 1}
                    pq.write_table(pa.Table.from_pylist([event]), file := Path(out, "event"))
                    before, start = items(user=user), time.perf_counter()
                    file.rename(inbox / f"{number}.parquet")
                    while items(user=user) == before or not items(candidates=[item]):
                        assert time.perf_counter() < start + 60, "the event was never served"
                        time.sleep(0.01)
                    delays.append(time.perf_counter() - start)
                    time.sleep(1)
    print(f"\nAn event is served after {np.median(delays):.2f} s, at most {max(delays):.2f} s")


def fit(name: str, out: str, **flags):
    paths = public.files(name)
    return lt.train(paths["train"], valid=paths["valid"], out=out, **ROLES, **flags)


def own(name: str, **flags) -> tuple[dict, list[float]]:
    """Gives the test's figures with the CPU's seconds, and each epoch's NDCG in validation."""
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        run = fit(name, out, **flags)
        seconds, found = time.process_time() - start, run.evaluate(public.files(name)["test"])
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        curve = [one["metrics"]["item_id"]["ndcg@10"] for one in lines if one["kind"] == "valid"]
    return found["metrics"]["item_id"] | {
        "seconds": seconds,
        "popularity": found["popularity"],
    }, curve


def peer(which: str, name: str) -> dict:
    script = Path(__file__).with_name("recommending_peer.py")
    env = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    # Or else RecTools spends half of its time on page faults.
    env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
    command = [os.environ["PEERS_PYTHON"], script, which, public.DATA / name]
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def quality() -> None:
    torch.set_num_threads(1)
    for name in filter(public.at_hand, SETS):
        ours, curve = own(name)
        found = {"Popularity": ours["popularity"] | {"seconds": 0}, "`sasrec`": ours}
        found["`dssm`"] = own(name, model="dssm")[0]
        if "PEERS_PYTHON" in os.environ:
            found["implicit's ALS"] = peer("als", name)
        if "PEERS_PYTHON" in os.environ and name == SETS[0]:
            found["RecTools' SASRec"] = theirs = peer("rectools", name)
            epochs = next((n for n, score in enumerate(curve, 1) if score >= theirs["valid"]), None)
            found["`sasrec`, until it validates as well"] = own(name, epochs=epochs)[0]
        rows = [
            [model, f"{one['hit_rate@10']:.4f}", f"{one['ndcg@10']:.4f}", f"{one['seconds']:.0f}"]
            for model, one in found.items()
        ]
        print_table(name, ["", "hit rate@10", "NDCG@10", "CPU seconds"], rows)


if __name__ == "__main__":
    parts = {"search": search, "index": index, "http": http, "live": live, "quality": quality}
    for part in sys.argv[1:] or parts:
        parts[part]()
