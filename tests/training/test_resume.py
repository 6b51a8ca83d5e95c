"""A run that is stopped anywhere and started again is the run that was never stopped."""

import errno
import itertools
import shutil
import signal
import uuid

import pandas as pd
import pytest
import torch
from plain.runs import signal_in_step

import longtail as lt
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.files import open_folder
from longtail.data.source import Source
from longtail.errors import CheckpointError, InvalidValueError, LongtailWarning, StorageError
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.signals import Interrupted
from longtail.training.loops import epochs, validating
from longtail.training.trainer import train


@pytest.fixture(scope="module")
def small(configure, logs, tmp_path_factory):
    """A run of a few epochs that gains, returns to its best model, and stops early."""
    path = tmp_path_factory.mktemp("small") / "log.parquet"
    columns = ["click", "item_id", "tags", "price"]
    pd.read_csv(logs / "train.csv", usecols=columns, nrows=2500).to_parquet(path)
    data = [f"data.train={path}", "data.valid=[]", "data.holdout=0.3", "data.shuffle_rows=600"]
    length = ["train.epochs=20", "train.validate_every=3", "train.patience=2"]
    model = ["model.hidden=[16]", "tables.dim=4", "optimizer.dense.lr=0.01"]
    return lambda *more: configure(*data, *length, *model, *more)


@pytest.fixture(scope="module")
def expected(small, outcome, tmp_path_factory):
    train(small(), path := tmp_path_factory.mktemp("whole"))
    return outcome(path)


@pytest.fixture
def stopped(small, interrupt, tmp_path):
    interrupt(small("train.checkpoint_every=1"), path := tmp_path / "stopped", 11)
    return path


def before_each(monkeypatch, methods, action):
    """Calls `action` ahead of these methods of a local folder."""
    kind = type(open_folder("."))
    for name in methods:
        original = getattr(kind, name)

        def method(*arguments, real=original):
            action()
            return real(*arguments)

        monkeypatch.setattr(kind, name, method)


def test_stopping_after_every_step_changes_nothing(small, expected, interrupt, outcome, tmp_path):
    for _ in range(expected[2][-1]["step"]):
        interrupt(small(), tmp_path, 1)
    train(RunFolder(tmp_path).read_config(), tmp_path)
    assert outcome(tmp_path) == expected


def test_a_signal_while_the_held_out_rows_are_learned_lets_the_run_end(
    small, expected, outcome, tmp_path
):
    with signal_in_step(expected[2][-1]["step"] + 2):
        train(small(), tmp_path)
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize(
    "settings",
    [
        "tables.admit.min_count=2 tables.evict.idle.steps=4 tables.keep_strings=true",
        "tables.admit={kind='bloom',min_count=2,capacity=500} tables.evict.capacity.rows=40",
        "tables.dtype=bfloat16 optimizer.tables.name=adam optimizer.wide.name=ftrl",
        "tables.compact={kind='adaptive',buckets=20} tables.admit.min_count=3 model.name=dcn",
        "train.micro_batches=2 optimizer.schedule={kind='cosine',warmup=3}",
    ],
)
def test_resuming_is_exact_with_any_kind_of_table(small, interrupt, outcome, tmp_path, settings):
    config = small(*settings.split(), "train.checkpoint_every=4", "train.epochs=4")
    whole = train(config, tmp_path / "whole")
    steps = (whole.samples - whole.held_out_learned) // 256
    for _ in range(steps // 5):
        interrupt(config, tmp_path / "run", 5)
    train(config, tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.filterwarnings("ignore:loading version")
def test_any_state_that_a_kill_can_leave_resumes(
    small, expected, outcome, tmp_path, monkeypatch, capsys
):
    run, copies = tmp_path / "run", (tmp_path / f"copy{n}" for n in itertools.count())
    with monkeypatch.context() as patch:
        before_each(patch, ["publish", "remove"], lambda: shutil.copytree(run, next(copies)))
        train(small("train.checkpoint_every=5"), run)
    log = capsys.readouterr().err
    assert all(event in log for event in ("epoch 2", "back to the best", "stopping"))
    assert outcome(run) == expected
    for copy in tmp_path.glob("copy*"):
        train(small(), copy)
        assert outcome(copy) == expected, copy


@pytest.mark.parametrize("holdout", [False, True])
@pytest.mark.filterwarnings("ignore:column .sample_id. differs")
def test_each_sample_counts_once(configure, interrupt, tmp_path, holdout):
    paths = [str(tmp_path / f"{n}.csv") for n in range(5)]
    for n, path in enumerate(paths):
        rows = pd.DataFrame({"sample_id": range(n * 200, n * 200 + 200)})
        rows.eval("click = sample_id % 2").to_csv(path, index=False)
    rows.eval("click = 1 - sample_id % 2").to_csv(valid := str(tmp_path / "v.csv"), index=False)
    data = [f"data.train={paths}", f"data.valid={[] if holdout else [valid]}"]
    length = ["train.epochs=2", "train.batch_size=32", "train.validate_every=1000"]
    config = configure(*data, *length, "data.shuffle_rows=150")
    for steps in (5, 20, 15):
        interrupt(config, tmp_path / "run", steps)
    result = train(config, tmp_path / "run")
    counts = lt.tables(TrainedRun(tmp_path / "run").model)["sample_id"].to_arrow()["count"]
    assert counts.to_pylist() == [1] * 1000
    assert result.samples == 2000 - holdout * result.valid.rows


def test_resuming_reads_neither_earlier_epochs_nor_the_held_out_rows(small, stopped, monkeypatch):
    passes, jobs = [], Source.turns
    monkeypatch.setattr(Source, "turns", lambda *args: passes.append(1) or jobs(*args))
    monkeypatch.setattr(epochs.EpochLoop, "_train_until", lambda *_: None)
    train(small(), stopped)
    assert len(passes) == 1


def test_a_signal_cuts_a_validation_short(small, expected, outcome, tmp_path, monkeypatch):
    def signal_and_evaluate(*arguments, real=validating.evaluate, **options):
        signal.raise_signal(signal.SIGINT)
        real(*arguments, **options)
        pytest.fail("the validation ran to its end")

    with monkeypatch.context() as patch:
        patch.setattr(validating, "evaluate", signal_and_evaluate)
        with pytest.raises(Interrupted, match="SIGINT, and saved at step 3"):
            train(small(), tmp_path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train(small(), tmp_path)
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize("steps", [3, 6, 8])
def test_a_damaged_newest_version_falls_back(small, expected, interrupt, outcome, tmp_path, steps):
    interrupt(small("train.checkpoint_every=1"), tmp_path, steps + 1)
    max((tmp_path / "checkpoints").glob("v*/dense.safetensors")).write_bytes(b"")
    (tmp_path / ".held-out").write_bytes(b"damaged too")
    with pytest.warns(LongtailWarning, match="the newest whole one"):
        train(small(), tmp_path)
    assert outcome(tmp_path) == expected


def test_a_run_with_no_whole_version_is_not_overwritten(small, stopped):
    for file in stopped.glob("checkpoints/v*/dense.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"(?s)cannot resume.*damaged.*delete"):
        train(small(), stopped)


def test_checkpoints_are_deltas_and_needless_ones_go(small, expected, interrupt, tmp_path):
    config, directory = small("train.checkpoint_every=1"), Directory(tmp_path / "checkpoints")
    interrupt(config, tmp_path, expected[2][-1]["step"])
    newest = directory.chain(max(directory.versions()))
    assert 1 < len(newest) <= len(directory.versions()) < newest[0].version
    best = directory.chain(train(config, tmp_path).version)
    assert directory.versions() == sorted(manifest.version for manifest in best)
    assert not (tmp_path / ".held-out").exists()


@pytest.mark.parametrize("writes", [0, 1, 2, 4, 15, 40])
def test_a_full_disk_leaves_the_run_resumable(
    small, expected, outcome, tmp_path, monkeypatch, writes
):
    def fill(counter=itertools.count()):  # noqa: B008
        if next(counter) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        before_each(patch, ["write", "publish"], fill)
        with pytest.raises(StorageError, match=r"No space left on device\. .* the same command"):
            train(small("train.checkpoint_every=2"), tmp_path)
    train(small(), tmp_path)
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optimizer.dense.lr=0.5", "optimizer.dense.lr: was 0.01, is now 0.5"),
        ("features.tags.kind=id", "features.tags.kind: was 'id_list', is now 'id'"),
        ("warm_start=/elsewhere", "warm_start: was not set, is now '/elsewhere'"),
    ],
)
def test_other_settings_are_refused_with_the_difference(small, stopped, change, message):
    with pytest.raises(InvalidValueError, match=message):
        train(small(change), stopped)


def test_an_edit_to_the_runs_own_config_is_refused(stopped):
    config = stopped / "config.toml"
    config.write_text(config.read_text().replace("patience = 2", "patience = 9"))
    with pytest.raises(InvalidValueError, match=r"train\.patience: was 2, is now 9"):
        train(RunFolder(stopped).read_config(), stopped)


def test_changed_data_is_refused_and_a_fresh_copy_is_not(configure, interrupt, logs, tmp_path):
    path, text = tmp_path / "log.csv", (logs / "train.csv").read_text()
    path.write_text(text)
    config = configure(f"data.train={path}")
    interrupt(config, tmp_path / "run", 30)
    flipped = text[:200_000] + text[200_000:].replace("\n0,", "\n1,", 1)
    for changed, message in [(flipped, "has other contents"), (text + "\n", r"had [\d,]+ bytes")]:
        path.write_text(changed)
        with pytest.raises(InvalidValueError, match=rf"log\.csv: {message}"):
            train(config, tmp_path / "run")
    path.write_text(text)
    assert train(config, tmp_path / "run").samples == 8000


def test_another_number_of_threads_is_announced(small, stopped):
    torch.set_num_threads(torch.get_num_threads() + 1)
    with pytest.warns(LongtailWarning, match="may differ .* threads was"):
        train(small(), stopped)


def test_a_missing_start_is_named(small, stopped):
    (stopped / "start.json").unlink()
    with pytest.raises(CheckpointError, match=r"start\.json is missing"):
        train(small(), stopped)


def test_an_unfinished_run_scores_with_its_best_model(small, outcome, interrupt, logs, tmp_path):
    config = small("train.calibrate=false", "train.learn_held_out=false")
    result = train(config, whole := tmp_path / "whole")
    interrupt(config, tmp_path := tmp_path / "run", result.step + 2)
    with pytest.warns(LongtailWarning, match="best model so far"):
        [scores] = TrainedRun(tmp_path).predict([logs / "valid.csv"])
    assert scores["click"].to_numpy().tobytes() == outcome(whole)[1]


def test_a_run_may_live_at_a_url(small, expected, interrupt, outcome):
    url = f"memory://{uuid.uuid4().hex}"
    interrupt(small(), f"{url}/first", 8)
    train(RunFolder(f"{url}/first").read_config(), f"{url}/first")
    assert outcome(f"{url}/first") == expected
    second = train(small(f"warm_start={url}/first", "train.epochs=1"), f"{url}/second")
    assert second.table_rows == expected[0]["table_rows"]
