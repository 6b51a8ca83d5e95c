"""`longtail inspect`, on a run whose ids have known counts."""

import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import longtail as lt
from longtail.cli import app
from longtail.config.layers import build_config
from longtail.errors import InvalidValueError
from longtail.evaluation.runs import TrainedRun
from longtail.training.trainer import train

ODD_NAME = "[/bold]\x1b[2J"
IDS = ["often"] * 37 + ["twice"] * 2 + ["7"]
FEATURES = {
    "counted": {"admit": {"min_count": 3}, "keep_strings": True},
    "counted.wide": {},
    "bloom": {"admit": {"kind": "bloom", "min_count": 3, "capacity": 100}},
    "capped": {"evict": {"capacity": {"rows": 1, "by": "frequency"}}},
    "adaptive": {"admit": {"min_count": 3}, "compact": {"kind": "adaptive", "buckets": 4}},
    "blocks": {"compact": {"kind": "dynamic_dim", "threshold": 3}},
    "pair": {"compact": {"kind": "multi_hash", "buckets": 5}},
    ODD_NAME: {},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("inspect")
    log = pd.DataFrame(dict.fromkeys(FEATURES, IDS) | {"click": [0, 1] * 20})
    log.to_csv(path := str(home / "log.csv"), index=False)
    log.replace("often", "later")[:20].to_csv(valid := str(home / "valid.csv"), index=False)
    settings = {
        "data": {"train": path, "valid": valid, "labels": "click"},
        "train": {"epochs": 1, "batch_size": 10},
        "tables": {"dim": 4, "features": FEATURES},
    }
    train(build_config(settings), home / "run")
    return home / "run"


def inspect(run, *flags):
    return CliRunner().invoke(app, ["inspect", str(run), *flags], catch_exceptions=False).stdout


def facts(run, table, key):
    text = inspect(run, "--table", table, "--key", key)
    return [dict(re.findall(r"(.+?)  +(.+)", block)) for block in text.split("\n\n")]


def test_every_table_is_listed_with_its_counts(run):
    heading, *lines = map(str.split, inspect(run).splitlines())
    listed = {line[0]: dict(zip(heading, line, strict=True)) for line in lines}
    assert len(listed) == len(lt.tables(TrainedRun(run).model))
    assert [listed["counted"][each] for each in ("dim", "rows", "pending")] == ["4", "1", "2"]
    assert listed['"counted.wide"']["rows"] == "3"
    assert int(listed["capped"]["evicted"]) >= 2
    assert r"[/bold]\x1b[2J" in listed


def test_an_admitted_key_has_its_count_step_and_exact_vector(run):
    [shown] = facts(run, "counted", "often")
    stored = lt.tables(TrainedRun(run).model)["counted"].lookup(["often"])[0]
    assert np.array(shown.pop("vector").split(), np.float32).tolist() == stored.tolist()
    assert shown == {
        "table": "counted",
        "key": f"{lt.keys(['often'])[0]} (from 'often')",
        "text": "often",
        "admitted": "yes",
        "count": "37",
        "last update": "step 4 of 4",
    }


@pytest.mark.parametrize(
    ("table", "key", "count", "reason"),
    [
        ("counted", "twice", "2", "its count is below the min_count of 3"),
        ("counted", "7.0", "1", "its count is below the min_count of 3"),
        ("counted", "-9", "0", "training had not seen it by step 4"),
        (
            "bloom",
            "twice",
            "2 (a Bloom filter's estimate)",
            "its count is below the min_count of 3",
        ),
        ("bloom", "new", "0 (a Bloom filter's estimate)", ".*, or the filter has forgotten.*"),
        ("capped", "7", "0", "training had not seen it by step 4, or its row was evicted"),
        ("adaptive", "twice", "2", ".*min_count of 3; it reads a row of adaptive.shared"),
        ("blocks.block1", "twice", "0", ".*earns this block"),
    ],
)
def test_a_key_without_a_row_is_told_why(run, table, key, count, reason):
    [shown] = facts(run, table, key)
    assert (shown["count"], shown["vector"]) == (count, "none")
    assert re.fullmatch(f"no: {reason}", shown["admitted"])


def test_a_feature_stands_for_its_tables_and_a_key_for_its_shared_rows(run):
    quotient, remainder, *weights = facts(run, "pair", "7")
    assert [quotient["row"][:2], remainder["row"][:2]] == ["1,", "2,"]
    assert [shown["admitted"] for shown in (quotient, remainder, *weights)] == ["yes"] * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--key", "7"], "--key needs --table"),
        (["--table", "blom"], "no table 'blom'; did you mean 'bloom'"),
        (["--table", "bloom", "--key", ""], "--key is empty"),
    ],
)
def test_a_mistake_is_explained(run, flags, message):
    with pytest.raises(InvalidValueError, match=message):
        inspect(run, *flags)


def test_a_bundle_has_the_runs_rows(run, tmp_path):
    CliRunner().invoke(app, ["export", str(run), "--out", str(bundle := tmp_path / "bundle")])
    own, served = (
        {cells[0]: cells[3] for cells in map(str.split, inspect(path).splitlines())}
        for path in (run, bundle)
    )
    assert served["counted"] == own["counted"] == "1"
    assert served["pair.quotient"] == own["pair.quotient"]
    for key in ("often", "twice"):
        assert facts(bundle, "counted", key)[0]["vector"] == facts(run, "counted", key)[0]["vector"]
    with pytest.raises(InvalidValueError, match="no vector for each id"):
        facts(bundle, "pair", "often")


def test_a_bundles_deltas_add_and_remove_rows(tmp_path):
    (folder := tmp_path / "log").mkdir()
    ids = [f"u{n // 10}" for n in range(2000)]
    pd.DataFrame({"user_id": ids, "click": [0, 1] * 1000}).to_csv(folder / "a.csv", index=False)
    settings = {"online.stop_when_idle": 0, "publish.every": 0, "tables.evict.capacity.rows": 120}
    live = {"follow": True, "publish": tmp_path / "bundle", "publish_anyway": True}
    run = lt.train(
        folder, label="click", out=tmp_path / "run", batch_size=100, settings=settings, **live
    )
    own, served = (
        inspect(p, "--table", "user_id").split()[-n]
        for p, n in [(run.path, 5), (live["publish"], 2)]
    )
    assert own == served
    assert facts(live["publish"], "user_id", "u0")[0]["vector"] == "none"
    assert facts(live["publish"], "user_id", "u199")[0]["vector"] != "none"
