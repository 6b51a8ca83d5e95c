import importlib
import sys
from pathlib import Path

import pyarrow.csv
import pytest

from longtail.data.simulate import ClickSimulator


@pytest.fixture
def compact(monkeypatch, tmp_path):
    """The benchmark, with an empty folder for its data."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    module = importlib.import_module("benchmarks.compact")
    monkeypatch.setattr(module.public, "DATA", tmp_path)
    monkeypatch.setattr(sys, "argv", ["compact"])
    return module


def test_absent_data_is_announced(compact, capsys):
    compact.main()
    assert capsys.readouterr().out.count("Skipping") == len(compact.SETS)


def test_every_variant_gets_a_row(compact, monkeypatch, tmp_path, capsys):
    (tmp_path / "log").mkdir()
    simulator = ClickSimulator()
    for part in ("train", "valid", "test"):
        rows = simulator.draw(2500)[0].select(["user_id", "click"])
        pyarrow.csv.write_csv(rows, tmp_path / "log" / f"{part}.csv")
    monkeypatch.setitem(compact.public.SETS, "log", {"labels": ["click"]})
    monkeypatch.setattr(compact, "SETS", ["log"])
    monkeypatch.setattr(compact, "SEEDS", [0])
    compact.main()
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[5:]]
    shares = {line[0].removeprefix("| "): int(line[2].rstrip("%")) for line in lines}
    assert list(shares) == ["plain", *compact.VARIANTS]
    assert (shares["hashed, equal size"], shares["hashed, 1/4"]) == (100, 25)
    assert shares["bfloat16"] < shares["plain"] == 100
