"""The demo: simulate a log, train on it as on any other, test, export and serve."""

import json
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from longtail.config.layers import build_config
from longtail.data.simulate import ClickSimulator
from longtail.errors import InvalidValueError
from longtail.evaluation.evaluator import BinaryMetrics
from longtail.evaluation.runs import TrainedRun
from longtail.exporting.zoo import exporter_for
from longtail.serving.server.listeners import Server
from longtail.serving.server.options import NamedBundle, ServerOptions
from longtail.training.trainer import train

_TRAIN_ROWS, _TEST_ROWS, _EPOCHS = 500_000, 50_000, 1


class DemoRequest(NamedTuple):
    """One request to the server, and its answer."""

    url: str
    request: str
    answer: str


class DemoResult(NamedTuple):
    """The demo's figures. `best_auc` is what the true click probabilities score in the test."""

    test_rows: int
    auc: float | None
    best_auc: float | None
    samples_per_second: float
    table_rows: dict[str, int]
    exchanges: tuple[DemoRequest, ...]


def run_demo(folder: Path) -> DemoResult:
    """Create the logs, `run/`, `bundle/` and a next-item model in a new or empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidValueError(f"{folder} exists and is not an empty folder; choose another --out")
    print("Simulating a click log with a long tail of users and items...", file=sys.stderr)
    best_auc = _simulate(folder)
    data = {"train": str(folder / "train.csv"), "labels": "click"}
    result = train(build_config({"data": data, "train": {"epochs": _EPOCHS}}), folder / "run")
    run = TrainedRun(folder / "run")
    test = run.evaluate([folder / "test.csv"])
    rows = {name: result.table_rows[name] for name in run.config.features}
    rate = result.samples / result.seconds
    print("Exporting the model, and serving it on loopback...", file=sys.stderr)
    exporter_for(run.config, run.model, folder / "bundle", None).write()
    row = pyarrow.csv.open_csv(folder / "test.csv").read_next_batch()[:1].drop_columns("click")
    scored = _ask(folder / "bundle", "/predict", {"rows": row.to_pylist()})
    print("Learning each user's next item from the clicks alone...", file=sys.stderr)
    exchanges = scored, _recommend(folder)
    return DemoResult(test.rows, test.metrics["click"].auc, best_auc, rate, rows, exchanges)


def _recommend(folder: Path) -> DemoRequest:
    log = pyarrow.csv.read_csv(folder / "test.csv")
    clicks = log.filter(log["click"].cast(pa.bool_())).select(["user_id", "item_id"])
    clicks = clicks.append_column("order", pa.array(range(len(clicks))))
    pyarrow.csv.write_csv(clicks, events := folder / "events.csv")
    data = {"train": str(events), "user": "user_id", "item": "item_id", "time": "order"}
    train(build_config({"data": data, "train": {"epochs": _EPOCHS}}), folder / "next-item")
    run, bundle = TrainedRun(folder / "next-item"), folder / "next-item-bundle"
    exporter_for(run.config, run.model, bundle, None, records=run.store.tables).write()
    return _ask(bundle, "/recommend", {"user": clicks["user_id"][0].as_py(), "k": 3})


def _ask(bundle: Path, path: str, body: dict[str, object]) -> DemoRequest:
    request = json.dumps(body, default=str)
    with (
        Server([NamedBundle(str(bundle))], ServerOptions(port=0, grpc_port=0)) as server,
        closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection,
    ):
        connection.request("POST", path, request, {"content-type": "application/json"})
        return DemoRequest(server.url + path, request, connection.getresponse().read().decode())


def _simulate(folder: Path) -> float | None:
    folder.mkdir(parents=True, exist_ok=True)
    simulator = ClickSimulator()
    pyarrow.csv.write_csv(simulator.draw(_TRAIN_ROWS)[0], folder / "train.csv")
    test, probability = simulator.draw(_TEST_ROWS)
    pyarrow.csv.write_csv(test, folder / "test.csv")
    return _auc(probability, test["click"])


def _auc(probability: NDArray[np.float64], clicks: pa.ChunkedArray) -> float | None:
    with BinaryMetrics() as metrics:
        metrics.add(np.log(probability / (1 - probability)).astype(np.float32), clicks.to_numpy())
        return metrics.result().auc
