"""DeepFM on Criteo's features: in process, and while it follows a trainer; and int8.

    python -m benchmarks.serving [process] [live] [quantized] [--keep FOLDER]

With --keep, the log, run and bundle are made only if FOLDER does not have them yet.
"""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w

import longtail as lt
from benchmarks import traffic
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import BATCH, ONE_HOT, as_keys

NUMBERS, IDS = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
USER = [*NUMBERS, *IDS[:13]]
TRAINED, FRESH = 200 * BATCH, 25 * BATCH
CANDIDATES = 100
LIVE_RATE, LIVE_SECONDS, LIVE_ROUNDS = 300, 5, 3


def prepare(folder: Path) -> None:
    """Zipf ids as 8 hex digits, and counts of which a fifth are missing."""
    random, rows = np.random.default_rng(0), TRAINED + FRESH
    ids = as_keys(ONE_HOT.indices(rows // BATCH)).transpose(1, 0, 2).reshape(len(IDS), rows)
    counts = random.lognormal(2, 2, (len(NUMBERS), rows)).astype(np.int64)
    columns = {"label": random.random(rows) < 0.15 + 0.2 * (ids[0] % 2)}
    columns |= {
        n: pa.array(c, mask=random.random(rows) < 0.2) for n, c in zip(NUMBERS, counts, strict=True)
    }
    columns |= {
        n: [f"{key:08x}" for key in (c % 2**32).tolist()] for n, c in zip(IDS, ids, strict=True)
    }
    log = pa.table(columns)
    pq.write_table(log[TRAINED:], folder / "fresh.parquet")
    kinds = {name: {"kind": "id" if name in IDS else "number"} for name in NUMBERS + IDS}
    pq.write_table(log[:TRAINED], folder / "train.parquet")
    (folder / "run.toml").write_text(tomli_w.dumps({"features": kinds}))
    train = "train train.parquet --label label --epochs 1 --config run.toml --out run"
    for command in (train, "export run --out bundle"):
        line = [*traffic.LONGTAIL, *command.split()]
        subprocess.run(line, cwd=folder, check=True, capture_output=True)


def requests(folder: Path, rows: int, shared: list[str]) -> list[dict[str, list[Any]]]:
    """Rows that were not trained on, as the Python lists that a service has."""
    fresh = pq.read_table(folder / "fresh.parquet", columns=NUMBERS + IDS)[: 2000 * rows]
    return [
        {
            name: cells[start : start + (1 if name in shared else rows)]
            for name, cells in columns.items()
        }
        for columns in [fresh.to_pydict()]
        for start in range(0, len(fresh) - rows + 1, rows)
    ]


def in_process(folder: Path) -> None:
    import torch

    from longtail.evaluation.runs import TrainedRun

    torch.set_num_threads(1)
    run, predictor = TrainedRun(folder / "run"), lt.Predictor(folder / "bundle")
    model, spec, table = run.model.eval(), run.config.spec, []

    def eager(columns: Any) -> np.ndarray:
        with torch.inference_mode():
            return model(spec.encode(columns)).sigmoid().numpy()[:, 0]

    for rows, turn in [(1, 60), (100, 15), (500, 6)]:
        lists = requests(folder, rows, [])
        for form, asked in {
            "lists": lists,
            "Arrow": list(map(pa.record_batch, lists[:500])),
        }.items():
            expected = eager(asked[0])
            np.testing.assert_allclose(predictor.predict(asked[0])["label"], expected, atol=1e-5)
            contenders = {  # Neither gets rows that the other has just brought into the cache.
                "eager": lambda i, asked=asked: eager(asked[i % len(asked)]),
                "ours": lambda i, asked=asked: predictor.predict(
                    asked[(i + len(asked) // 2) % len(asked)]
                ),
            }
            theirs, ours = interleave(contenders, 16, turn).values()
            table.append([rows, form, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.2f}x"])
    print_table("In process, one thread", ["rows", "as", "eager ms", "Predictor ms", "rate"], table)


def live(folder: Path) -> None:
    """A trainer on the same machine gets a file each second, in every other spell."""
    fresh = pq.read_table(folder / "fresh.parquet")
    asked = list(map(traffic.binary_request, requests(folder, CANDIDATES, USER)[:200]))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        inbox, bundle = Path(scratch, "inbox"), Path(scratch, "bundle")
        inbox.mkdir()
        pq.write_table(fresh[:BATCH], inbox / "0.parquet")
        flags = ["--label", "label", "--warm-start", folder / "run", "--out", Path(scratch, "run")]
        flags += ["--follow", "--publish", bundle, "--publish-every", 1]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        with traffic.running("train", inbox, *flags, env=env, stderr=subprocess.DEVNULL) as trainer:
            while not list(bundle.glob("*/manifest.json")):
                assert trainer.poll() is None, "the trainer has failed"
                time.sleep(0.1)
            with traffic.serving(bundle) as (port, _):
                connections, feed = (
                    [traffic.Connection(port) for _ in range(4)],
                    Feed(fresh, inbox, port),
                )
                times: dict[str, list[float]] = {"quiet": [], "a delta each second": []}
                traffic.drive(connections, asked, 2, LIVE_RATE)
                for _, spell in itertools.product(range(LIVE_ROUNDS), times):
                    feeding = pool.submit(feed.run, 0 if spell == "quiet" else LIVE_SECONDS)
                    times[spell] += traffic.drive(connections, asked, LIVE_SECONDS, LIVE_RATE)
                    feeding.result()
    quiet = np.percentile(times["quiet"], 99)
    table = [
        [spell, f"{len(some):,}", *percentiles(some), f"{np.percentile(some, 99) / quiet:.2f}x"]
        for spell, some in times.items()
    ]
    header = ["", "requests, none failed", "p50 ms", "p99 ms", "p99 to quiet"]
    print_table(f"Following a trainer, at {LIVE_RATE} requests/s", header, table)
    print(
        f"\n{len(feed.versions)} versions were served. From a file's arrival to a changed score: "
        f"median {np.median(feed.delays):.2f} s, worst {max(feed.delays):.2f} s"
    )


class Feed:
    """Each file brings an id that is new. It is served once it scores unlike an unknown one."""

    def __init__(self, fresh: pa.Table, inbox: Path, port: int) -> None:
        self.delays: list[float] = []
        self.versions: set[int] = set()
        self._port, self._inbox, self._files = port, inbox, []
        self._row = fresh[:1].drop_columns("label").to_pydict()
        for number in range(1, LIVE_ROUNDS * LIVE_SECONDS + 1):
            rows = fresh[number * BATCH : (number + 1) * BATCH]
            ids = pa.array([f"new{number}", *rows["C3"][1:].to_pylist()])
            rows = rows.set_column(rows.schema.get_field_index("C3"), "C3", ids)
            pq.write_table(rows, file := inbox.with_name(f"{number}.parquet"))
            self._files.append(file)

    def run(self, files: int) -> None:
        ask, start, waiting, sent = traffic.Connection(self._port), time.perf_counter(), {}, 0
        while sent < files or waiting:
            if sent < files and time.perf_counter() >= start + sent:
                file, sent = self._files.pop(0), sent + 1
                file.rename(self._inbox / file.name)
                waiting[f"new{file.stem}"] = time.perf_counter()
            time.sleep(0.05)
            if waiting:
                answer = json.loads(
                    ask(traffic.rows_request(self._row | {"C3": ["never", *waiting]}))
                )
                unknown, *scores = answer["outputs"]["label"]
                self.versions.add(answer["version"])
                for name, score in zip(list(waiting), scores, strict=True):
                    if abs(score - unknown) > 1e-6:
                        self.delays.append(time.perf_counter() - waiting.pop(name))


def quantized(folder: Path) -> None:
    from benchmarks import public
    from longtail.evaluation.bundles import BundleScorer
    from longtail.exporting.zoo import exporter_for

    if not public.at_hand("frappe"):
        return
    run, test = (
        public.trained(public.data_section("frappe"))[0],
        [public.files("frappe")["test"]],
    )
    exact, table = run.evaluate(test).metrics["label"].auc, []
    for quantize in (None, "float16", "int8"):
        with tempfile.TemporaryDirectory() as bundle:
            exporter = exporter_for(run.config, run.model, bundle, quantize)
            size = sum(file.size for file in exporter.write().rows)
            auc = BundleScorer(bundle).evaluate(test).metrics["label"].auc
        shape = max(exporter.layout.tables, key=lambda one: one.dim)
        figures = [f"{size:,}", f"{auc:.6f}", f"{auc - exact:+.6f}"]
        table.append([shape.encoding, shape.dim, shape.row_bytes, *figures])
    header = ["rows", "dim", "bytes a row", "bytes of all tables", "test AUC", "against the run"]
    print_table("DeepFM on Frappe", header, table)


def percentiles(times: list[float]) -> list[str]:
    return [f"{value:.2f}" for value in np.percentile(times, [50, 99])]


def main() -> None:
    parts = {"process": in_process, "live": live, "quantized": quantized}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if not (folder / "bundle").exists():
            folder.mkdir(parents=True, exist_ok=True)
            prepare(folder)
        for name in arguments.parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
