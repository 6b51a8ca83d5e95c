import tomllib

import pytest

from longtail.config.layers import build_config, parse_assignment
from longtail.data.features import Id
from longtail.errors import InvalidValueError

BASE = {"data": {"train": ["log.csv"], "labels": ["click"]}}


def config(*assignments):
    return build_config(BASE, *map(parse_assignment, assignments))


def test_the_written_config_reads_back_the_same():
    original = config("model.name=dlrm", "model.top=[8, 4]", 'features."a.b [c]".kind=id')
    assert build_config(tomllib.loads(original.to_toml())) == original
    assert original.features == {"a.b [c]": Id()}


def test_later_layers_win_and_leave_the_rest():
    result = config("tables.dim=4", "tables.init_std=0.5", "tables.dim=8", "data.ignore=ts")
    assert (result.tables.dim, result.tables.init_std, result.data.ignore) == (8, 0.5, ("ts",))


def test_another_kind_or_model_drops_the_settings_of_the_old_one():
    number = ["features.x.kind=number", "features.x.mean=1"]
    assert config(*number, "features.x.kind=id").features == {"x": Id()}
    assert config("model={name='wdl', hidden=[4]}", "model.name=dcn") == config("model.name=dcn")


def test_a_model_may_be_named_after_its_settings():
    assert config("model.hidden=[4]").model.name == "deepfm"
    assert config("model.hidden=[4]", "model.name=dcn").model.hidden == (4,)
    with pytest.raises(InvalidValueError, match=r"no setting 'model\.hidden'"):
        config("model.hidden=[4]", "model.name=dlrm")


@pytest.mark.parametrize(
    ("every", "not_yet", "due"),
    [("'50'", (49, 1e9), (50, 0)), ("30s", (10**9, 29), (1, 30)), ("1.5m", (1, 89), (1, 90))],
)
def test_checkpoints_fall_due_by_steps_or_by_time(every, not_yet, due):
    options = config(f"train.checkpoint_every={every}").train
    assert not options.checkpoint_due(*not_yet)
    assert options.checkpoint_due(*due)


def test_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert config().data.train == (str(tmp_path / "log.csv"),)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=2", "no setting 'train.epoch'; did you mean 'epochs'"),
        ("model.hiden=[2]", "no setting 'model.hiden'; did you mean 'hidden'"),
        ("precision=bfloat16", "no setting 'precision'; did you mean 'train.precision'"),
        ("model.microbatches=2", "did you mean 'train.micro_batches'"),
        ("train.precision=bfloat61", "precision cannot be 'bfloat61'; did you mean 'bfloat16'"),
        ("optimizer.dense.name=adan", "did you mean 'adam'"),
        ("optimizer.schedule.kind=cosin", "did you mean 'cosine'"),
        ("optimizer.schedule.steps=9", "a constant schedule has no last step"),
        ("publish.every=5", "need --publish"),
        ("publish={bundle='b', every='soon'}", "'soon' is not a time"),
        ("online.wait=1", "need --follow or a kafka"),
        ("modle.name=dlrm", "did you mean 'model'"),
        ("model.name=deepfn", "model.name cannot be 'deepfn'; did you mean 'deepfm'"),
        ("model.hidden=[4, 0]", "model.hidden.1 cannot be 0"),
        ("model=dlrm", "model cannot be 'dlrm', since it is a section; set model.name='dlrm'"),
        ("optimizer.tables=ftrl", "set optimizer.tables.name='ftrl'"),
        ("optimizer.schedule=cosine", "set optimizer.schedule.kind='cosine'"),
        ("train=3", "set train.KEY=VALUE"),
        ("model.hidden=64,32", r"give a list in brackets, as in model.hidden=\[A, B\]"),
        ("train.dropout=0", "did you mean 'model.dropout'"),
        ("model={name='dlrm', hidden=[8]}", "no setting 'model.hidden'; choose from .*'top'"),
        ("optimizer.lr=0.1", "'optimizer.dense.lr' for the network"),
        ("optimizer.dense.learning_rate=0.1", "did you mean 'lr'"),
        ("tables.dim=wide", "tables.dim cannot be 'wide'"),
        ("optimizer.dense.lr=nan", "optimizer.dense.lr cannot be nan"),
        ("features.x.separator=;", "'features.x' needs the key 'kind'"),
        ("features.x={kind='number', boundaries=[2, 1]}", "features.x.boundaries: .* increasing"),
        ("features.click.kind=id", "a label and a feature"),
        ("data.ignore=click", "also ignored"),
        ("data.labels=[]", "no label was given"),
        ("train.checkpoint_every=0s", "train.checkpoint_every: '0s' is not an interval"),
        ("train.checkpoint_every=1.5", "1.5 is not an interval; give steps"),
        ("format_version=3", "format version 3"),
        ("seed", "is not key=value"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(InvalidValueError, match=message):
        config(assignment)
