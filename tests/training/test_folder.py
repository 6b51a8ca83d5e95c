import shutil

import pytest

from longtail.errors import CheckpointError, InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.training.trainer import train


@pytest.fixture(scope="module")
def finished(configure, tmp_path_factory):
    train(configure(), path := tmp_path_factory.mktemp("finished"))
    return path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_never_overwritten(configure, run):
    before = contents(run)
    with pytest.raises(InvalidValueError, match=r"finished run .*seed: was 0, is now 1"):
        train(configure("seed=1"), run)
    assert train(configure(), run) == RunFolder(run).read_result()
    assert contents(run) == before


@pytest.mark.parametrize("name", ["notes.txt", "config.toml"])
def test_a_folder_of_other_files_is_left_alone(configure, tmp_path, name):
    (tmp_path / name).write_text("mine = true")
    with pytest.raises(InvalidValueError, match="is not a run"):
        train(configure(), tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine = true"}


def test_a_file_is_no_place_for_a_run(configure, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidValueError, match="is not a run"):
        train(configure(), tmp_path / "file")


def test_an_unfinished_run_scores_with_a_warning(run):
    (run / "result.json").unlink()
    with pytest.warns(LongtailWarning, match="not finished"):
        TrainedRun(run)


def test_a_second_trainer_is_kept_out(configure, tmp_path):
    with (
        RunFolder(tmp_path).claim(),
        pytest.raises(InvalidValueError, match="another process is training"),
    ):
        train(configure(), tmp_path)


def test_a_model_refuses_features_that_it_was_not_trained_with(run):
    config = run / "config.toml"
    config.write_text(config.read_text().replace('separator = "|"', 'separator = ";"'))
    with pytest.raises(CheckpointError, match="not those that the model was trained with"):
        TrainedRun(run)


def test_a_damaged_result_is_named(run):
    (run / "result.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"result\.json is damaged"):
        TrainedRun(run)
