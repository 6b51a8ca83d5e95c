"""Bundles that format version 1 wrote must give the same scores for ever. Never rewrite them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import longtail as lt
from longtail.bundle.directory import Bundle

FORMAT1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize("name", ["published", "own"])
def test_each_pinned_version_scores_as_it_did(name):
    pinned = json.loads((FORMAT1 / f"{name}.json").read_text())
    assert Bundle(FORMAT1 / name).versions() == list(range(1, len(pinned["outputs"]) + 1))
    for version, outputs in enumerate(pinned["outputs"], 1):
        found = lt.Predictor(FORMAT1 / name, version=version).predict(pinned["rows"])
        assert found.keys() == outputs.keys()
        for output, values in outputs.items():
            np.testing.assert_allclose(found[output], values, atol=1e-5)


def test_rows_can_be_read_from_the_page_alone():
    folder = FORMAT1 / "published" / "v00000001"
    tables = json.loads((folder / "layout.json").read_text())["tables"]
    (file,) = json.loads((folder / "manifest.json").read_text())["rows"]
    entries = pa.ipc.open_file(folder / file["name"]).read_all().to_pylist()
    entry = next(one for one in entries if tables[one["table"]]["encoding"] == "int8")
    table = tables[entry["table"]]
    row = np.dtype([("steps", "i1", table["dim"]), ("scale", "<f4")])
    rows = np.frombuffer(bytes(entry["rows"]), row)
    assert len(rows) == len(set(entry["keys"])) > 0
    assert (abs(rows["steps"]).max(1) == 127).all()
    assert (rows["scale"] > 0).all()
