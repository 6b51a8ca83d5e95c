"""A command runs no code out of a run's folder unasked, and overwrites nothing that it needs."""

import os
import shutil
import subprocess
import sys
import warnings

import pytest
from plain.runs import write_logs

import longtail as lt
from longtail import cli
from longtail.models import custom
from longtail.training.api import Run

MODEL = """
import os, torch
open(os.environ["TRACE"], "w").close()
class Net(torch.nn.Linear):
    def __init__(self, schema): super().__init__(len(schema.flat), 1)
    def forward(self, inputs): return super().forward(inputs.flat())
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Logs, a `run` with its `bundle`, and `theirs`: a run that holds its model's module."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "logs").mkdir()
    log = write_logs(folder / "logs", train=600, valid=100) / "train.csv"
    lt.train(log, label="click", model="lr", epochs=1, out=folder / "run").export(folder / "bundle")
    (folder / "their_net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("TRACE", os.devnull)
        lt.train(log, label="click", model="their_net:Net", epochs=1, out="theirs")
    (folder / "their_net.py").rename(folder / "theirs/their_net.py")
    return folder


@pytest.fixture
def longtail(made, tmp_path, monkeypatch, capsys):
    """Runs a command as a new process would, in a copy of those files. Returns its errors."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACE", str(tmp_path / "imported"))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def forget():
        custom._named_models.clear()
        custom.opened_runs.clear()
        for name in ("their_net", "theirs", "theirs.their_net"):
            sys.modules.pop(name, None)

    def run(command, status=0):
        forget()
        monkeypatch.setattr(sys, "argv", ["longtail", *command.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        errors = capsys.readouterr().err
        assert ended.value.code == status, errors
        return errors

    forget()
    yield run
    forget()


@pytest.mark.parametrize(
    "command",
    [
        "inspect .",
        "evaluate . ../logs",
        "predict . ../logs",
        "export . --out ../new",
        "train ../logs --label click --warm-start . --out ../new",
        "train ../logs --label click --warm-start . --model lr --out ../new",
        "train --config config.toml --out ../new",
    ],
)
def test_no_code_runs_out_of_the_run_that_a_command_is_in(longtail, tmp_path, monkeypatch, command):
    monkeypatch.chdir("theirs")
    monkeypatch.setenv("PYTHONPATH", ".")
    assert f"PYTHONPATH={tmp_path}/theirs" in longtail(command, 2)
    assert not (tmp_path / "imported").exists()


def test_nor_does_it_as_a_package_or_from_python(longtail, tmp_path, monkeypatch):
    (tmp_path / "theirs/start.json").unlink()
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    with pytest.raises(lt.LongtailError, match="if you trust that code"):
        Run("theirs", 0, {}).predict("logs")
    config = tmp_path / "theirs/config.toml"
    config.write_text(config.read_text().replace("their_net:", "theirs.their_net:"))
    assert "if you trust that code" in longtail("inspect theirs", 2)
    assert not (tmp_path / "imported").exists()


def test_a_runs_file_cannot_pass_for_a_library_under_python_m(longtail, tmp_path):
    (tmp_path / "theirs/typer.py").write_text(MODEL)
    command = [sys.executable, "-m", "longtail", "--version"]
    subprocess.run(command, cwd="theirs", check=True, capture_output=True)
    assert not (tmp_path / "imported").exists()


def test_code_that_is_named_or_outside_a_run_is_imported(longtail, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir("theirs")
        longtail("train --config config.toml --model their_net:Net --out ../named")
        patch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
        longtail("inspect .")
    for name in ("their_net.py", "config.toml"):  # A project may have a config of that name.
        shutil.copy(f"theirs/{name}", name)
    longtail("inspect theirs")
    longtail("train --config config.toml --out again")


@pytest.mark.parametrize(
    "command",
    [
        "predict run logs --out run/config.toml",
        "predict bundle logs --out logs/../run/metrics.jsonl",
        "predict run logs --out file://{here}/theirs/result.json",
        "predict run logs --out link.csv",
        "predict run logs --out run/checkpoints/longtail.json",
        "predict run logs --out bundle/bundle.json",
        "predict bundle logs --out bundle/v00000001/layout.json",
        "predict run logs --out logs/valid.csv",
        "predict run logs/*.csv --out {here}/logs/valid.csv",
        "predict run file://{here}/logs/valid.csv --out logs/valid.csv",
        "export run --out run/checkpoints/v00000099",
        "export run --out bundle/v00000002",
        "train logs --label click --out run/tensorboard/new",
        "train logs --label click --out new --publish new/checkpoints",
    ],
)
def test_no_output_goes_over_a_run_a_bundle_or_an_input(longtail, tmp_path, command):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    os.symlink("run/start.json", "link.csv")
    before, errors = contents(), longtail(command.format(here=tmp_path), 2)
    assert "belongs to the" in errors or "is also an input" in errors
    assert contents() == before


def test_a_table_is_not_written_over_a_run(longtail):
    with pytest.raises(lt.LongtailError, match="belongs to the run"):
        lt.Table(1).to_parquet("run/start.json")


def test_other_names_in_a_run_are_free(longtail):
    for _ in range(2):
        longtail("predict run logs --out run/scores.csv")
    longtail("export run --out run/bundle")
