import importlib
import sys
from pathlib import Path

import pytest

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
