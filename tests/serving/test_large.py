"""Quantizing at a size where 32-bit counts overflow, and on real data."""

from pathlib import Path

import numpy as np
import pytest
import torch

import longtail as lt
from longtail.config.layers import build_config
from longtail.evaluation.bundles import BundleScorer
from longtail.evaluation.runs import TrainedRun
from longtail.exporting.zoo import exporter_for
from longtail.training.trainer import train

FRAPPE = Path(__file__).resolve().parents[3] / "shared" / "data" / "frappe"

pytestmark = pytest.mark.slow


class Rows(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.rows = lt.nn.Embedding(table)

    def forward(self, key):
        return self.rows(key) * 2


def test_int8_keeps_the_first_and_last_of_over_two_billion_elements(tmp_path):
    """It takes about 5 GB of memory, and 2 GB of disk."""
    dim, block = 1024, 4096
    count = 2**31 // dim + block
    table, vectors = (
        lt.Table(dim, dtype="float16"),
        np.random.default_rng(0).normal(size=(block, dim)),
    )
    for start in range(0, count, block):
        table.upsert(np.arange(start, start + block), vectors.astype(np.float32) + start / count)
    keys = np.array([0, 1, 2**31 // dim - 1, 2**31 // dim, count - 1])
    exact = 2 * table.lookup(keys)
    settings = {"features": ["key"], "example": (torch.arange(3),), "outputs": "row"}
    lt.export(Rows(table), tmp_path, **settings, quantize="int8")
    table.close()
    found = lt.Predictor(tmp_path).predict({"key": keys})["row"]
    assert (abs(found - exact) <= abs(exact).max(1, keepdims=True) / 253.9).all()


@pytest.mark.skipif(not FRAPPE.is_dir(), reason="the Frappe data is not here")
def test_int8_loses_under_a_thousandth_of_auc_on_frappe(tmp_path):
    data = {"train": str(FRAPPE / "train.csv.gz"), "labels": "label"}
    train(build_config({"data": data, "train": {"epochs": 3}}), tmp_path / "run")
    run, test = TrainedRun(tmp_path / "run"), [FRAPPE / "test.csv.gz"]
    exporter = exporter_for(run.config, run.model, tmp_path / "bundle", "int8")
    exporter.write()
    sizes = {(t.name.partition(".")[2], t.dim, t.row_bytes) for t in exporter.layout.tables}
    assert sizes == {("", 16, 20), ("wide", 1, 4), ("statistics", 2, 8)}
    exact = run.evaluate(test).metrics["label"].auc
    assert exact > 0.95
    assert BundleScorer(tmp_path / "bundle").evaluate(test).metrics["label"].auc > exact - 0.001
