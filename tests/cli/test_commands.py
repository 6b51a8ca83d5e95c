"""The command line, as real processes."""

import io
import json
import re
import subprocess
import sys
import tomllib

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from training import forking

from longtail.data.simulate import ClickSimulator

ODD_NAME = "[/bold] a.b\x1b[2J"


def longtail(command, cwd, status=0, python=None):
    """With options for `python`, even none, it is a new interpreter and not a fork."""
    if python is None:
        done = forking.run(command.split(), cwd)
    else:
        arguments = [sys.executable, *python, "-m", "longtail", *command.split()]
        done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder of logs."""
    home = tmp_path_factory.mktemp("home")
    log = ClickSimulator().draw(8000)[0].to_pandas().rename(columns={"device": ODD_NAME})
    log["row"] = [f"{n:06}" for n in range(len(log))]
    log[:6000].to_csv(home / "train.tsv.gz", sep="\t", index=False)
    log[6000:].to_csv(home / "test.csv", index=False)
    log[6000:].drop(columns="click").iloc[:, ::-1].to_parquet(home / "unlabelled.parquet")
    log[:0].to_csv(home / "header.csv", index=False)
    log[:3].assign(price=["1", "free", "2"]).to_csv(home / "bad.csv", index=False)
    return home


@pytest.fixture(scope="module")
def trained(home):
    """The process that made `home / "run"`."""
    flags = "--label click --ignore row --epochs 2 --batch-size 200 --seed 3 --set tables.dim=8"
    return longtail(f"train train.tsv.gz {flags} --out run", home)


@pytest.fixture(scope="module")
def predicted(home, trained):
    text = longtail("predict run test.csv --keep row --keep click", home).stdout
    return pd.read_csv(io.StringIO(text), dtype={"row": str, "click": "float32"})


def test_help_loads_no_heavy_library(home):
    done = longtail("--help", home, python=["-X", "importtime"])
    assert all(command in done.stdout for command in ("demo", "train", "evaluate", "predict"))
    assert not re.search(r"\| +(torch|pyarrow)$", done.stderr, re.MULTILINE)


def test_train_prints_progress_to_stderr_and_the_result_to_stdout(trained):
    assert re.search(r"click: AUC 0\.\d+, log loss", trained.stdout)
    assert "epoch" not in trained.stdout
    assert re.search(r"tags +id_list", trained.stderr)
    assert r"[/bold] a.b\x1b[2J" in trained.stderr


def test_the_flags_reach_the_written_config(home, trained):
    config = tomllib.loads((home / "run/config.toml").read_text())
    assert (config["seed"], config["tables"]["dim"], config["train"]["batch_size"]) == (3, 8, 200)
    assert [*config["features"]] == ["user_id", "item_id", "category", "tags", "price", ODD_NAME]


def test_predict_keeps_columns_and_order(predicted):
    assert list(predicted) == ["row", "click_actual", "click"]
    assert predicted["row"].tolist() == [f"{n:06}" for n in range(6000, 8000)]


def test_evaluate_equals_scikit_learn_on_the_predictions(home, predicted):
    truth, scores = predicted["click_actual"], predicted["click"].astype(float)
    expected = {
        "auc": pytest.approx(roc_auc_score(truth, scores), abs=1e-12),
        "logloss": pytest.approx(log_loss(truth, scores), rel=1e-6),
        "calibration": pytest.approx(scores.mean() / truth.mean()),
    }
    result = json.loads(longtail("evaluate run test.csv --json", home).stdout)
    assert result == {"rows": 2000, "metrics": {"click": expected}}


def test_evaluate_by_group_equals_scikit_learn_within_each(home, predicted):
    groups = [rows for _, rows in predicted.groupby(pd.read_csv(home / "test.csv")["category"])]
    mixed = [rows for rows in groups if rows["click_actual"].nunique() == 2]
    total = sum(len(rows) * roc_auc_score(rows["click_actual"], rows["click"]) for rows in mixed)
    text = longtail("evaluate run test.csv --group-by category", home).stdout
    assert f"AUC by group {total / sum(map(len, mixed)):.4f}, groups {len(mixed)}," in text


def test_the_config_repeats_the_run_and_parquet_scores_like_csv(home, predicted, tmp_path):
    longtail(f"train --config {home}/run/config.toml --out again", tmp_path)
    longtail(f"predict again {home}/unlabelled.parquet --out scores.parquet", tmp_path)
    assert pd.read_parquet(tmp_path / "scores.parquet").equals(predicted[["click"]])


def test_no_rows_give_a_header_alone(home, trained):
    assert longtail("predict run header.csv", home).stdout == "click\n"


def test_a_closed_pipe_ends_predict_quietly(home, trained):
    command = f"'{sys.executable}' -m longtail predict run {'test.csv ' * 20} | head -1"
    done = subprocess.run(command, shell=True, cwd=home, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("click\n", "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train test.csv --label clik --out new", "no column 'clik'; did you mean 'click'"),
        ("train test.csv --label click --out run", "holds a finished run"),
        ("train test.csv --label click --out new --model dlmr", "did you mean 'dlrm'"),
        ("evaluate run test.csv --group-by usr_id", "no column 'usr_id'"),
        ("evaluate . test.csv", "is not a run"),
        ("predict run bad.csv", "bad.csv, line 3, column 'price': 'free' is not a number"),
        ("predict run test.csv --out test.csv", "also an input"),
        ("predict run test.csv --out run", "Is a directory"),
        ("demo --out run", "not an empty folder"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(home, trained, command, message):
    done = longtail(command, home, status=2)
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert done.stdout == ""
    assert not (home / "new").exists()


def test_the_demo_comes_close_to_the_best_possible_auc(tmp_path):
    text = longtail("demo", tmp_path, python=[]).stdout
    auc, best = (float(re.search(rf"{key} +(0\.\d+)", text)[1]) for key in ("AUC", "possible"))
    assert best - 0.06 < auc < best
    assert all(word in text for word in ("simulated", "samples/s", "user_id"))
    assert len(json.loads(text.splitlines()[-1])["items"]) == 3
    assert not list(tmp_path.iterdir())
