"""What commands tell a user beside their results."""

import io
import subprocess
import sys

import pandas as pd
import pytest
from plain.films import ROLES, SMALL, viewings
from training import forking
from typer.testing import CliRunner

import longtail as lt
from longtail.cli import app
from longtail.errors import InvalidValueError, LongtailWarning


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A next-item model whose ids have commas, as in "Part, 21"."""
    log = viewings(60)
    log["film"] = "Part, " + log.film
    return lt.train(log, out=tmp_path_factory.mktemp("run"), epochs=1, settings=SMALL, **ROLES)


def recommended(run, history):
    words = ["recommend", str(run.path), "--history", history]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    return pd.read_csv(io.StringIO(printed)).film.tolist()


def test_a_history_is_a_line_of_csv(run):
    expected = run.recommend(history=["Part, 21", "Part, 24"]).items
    assert recommended(run, '"Part, 21", "Part, 24"') == expected
    assert recommended(run, "") == run.recommend().items != expected
    with pytest.raises(InvalidValueError, match="no line of CSV"):
        recommended(run, '"Part, 21')


def test_a_historys_unknown_items_are_told(run):
    with pytest.warns(LongtailWarning, match="does not know 2 of .* such as '21'"):
        recommended(run, '"Part, 24",Part, 21')


def test_train_tells_which_version_is_live(tmp_path):
    viewings(60).assign(liked=lambda log: log.index % 2).to_csv(tmp_path / "log.csv", index=False)
    flags = "--label liked --model lr --epochs 1 --publish live --publish-every 1000"
    words = f"train log.csv {flags} --out run".split()
    assert "Live: version 1 of " in forking.run(words, tmp_path).stdout
    assert (
        "`longtail rollback live --release`" in forking.run(["rollback", "live@1"], tmp_path).stdout
    )
    assert "live, as a rollback left it" in forking.run(words, tmp_path).stdout


def test_train_ends_quietly_once_triton_is_loaded():
    pytest.importorskip("triton")
    code = (
        "import atexit, gc, triton; from longtail.cli.train import _skip_last_collection as skip; "
    )
    command = [sys.executable, "-c", code + "gc.freeze(); atexit.register(skip)"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
