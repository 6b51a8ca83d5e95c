import importlib
import sys
from pathlib import Path

import pyarrow.csv
import pytest

from longtail.data.simulate import ClickSimulator

pytest.importorskip("lightgbm")


@pytest.fixture
def quality(monkeypatch, tmp_path):
    """The benchmark, with empty folders for its data and its finished runs."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    module = importlib.import_module("benchmarks.quality")
    monkeypatch.setattr(module.public, "DATA", tmp_path)
    monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", ["quality"])
    return module


def test_absent_data_is_announced(quality, capsys):
    quality.main()
    assert "Skipping frappe" in capsys.readouterr().out


def test_a_model_is_measured_beside_its_peers_and_only_once(quality, monkeypatch, tmp_path, capsys):
    (tmp_path / "log").mkdir()
    simulator = ClickSimulator()
    for part in ("train", "valid", "test"):
        pyarrow.csv.write_csv(simulator.draw(2000)[0], tmp_path / "log" / f"{part}.csv")
    monkeypatch.setitem(quality.public.SETS, "log", {"labels": ["click"]})
    case = quality.Case("log", "lr", "train.epochs=3")
    monkeypatch.setattr(quality, "DEFAULTS", {case: {"click": 0.99}})
    monkeypatch.setattr(quality, "SEEDS", [0])
    quality.defaults()
    printed = capsys.readouterr().out
    *_, ours, _, target, linear, trees, _ = printed.splitlines()[-1].split(" | ")
    assert target == "0.99 missed"
    assert min(map(float, (ours, linear, trees))) > 0.53
    for part in ("train", "valid", "test"):
        (tmp_path / "log" / f"{part}.csv").unlink()
    quality.defaults()
    assert capsys.readouterr().out == printed


def test_a_record_attempt_is_chosen_by_the_validation_file(quality, monkeypatch, tmp_path, capsys):
    (tmp_path / "log").mkdir()
    scores = {"a": {"valid": 0.7, "test": 0.9}, "b": {"valid": 0.8, "test": 0.6}}
    monkeypatch.setattr(quality, "aucs", lambda case, _, part: {"y": scores[case.model][part]})
    cases = [quality.Case("log", model) for model in scores]
    monkeypatch.setattr(quality, "RECORDS", {"log": ({"y": 0.85}, cases)})
    quality.records()
    printed = capsys.readouterr().out
    assert "0.6000 | 0.6000-0.6000 | 0.85 missed" in printed
    assert "0.9" not in printed
