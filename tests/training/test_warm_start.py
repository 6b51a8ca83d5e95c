"""Yesterday's model, today's data."""

import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import longtail as lt
from longtail.config.layers import parse_assignment, read_layer
from longtail.data.chunk import Chunk
from longtail.errors import CheckpointError, InvalidValueError
from longtail.evaluation.model import logits_of
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.training import warm_start
from longtail.training.inputs.dataset import Dataset
from longtail.training.loops.base import table_rows
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train


@pytest.fixture(scope="module")
def log(logs):
    """With a second number and a second label, so that they can change places too."""
    frame = pd.read_csv(logs / "train.csv")
    return frame.assign(weight=np.sqrt(frame.index), cheap=frame["price"] < 20)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The config that the command line makes for a frame of rows."""

    def configure(rows, out, *assignments):
        rows.to_csv(path := tmp_path_factory.mktemp("day") / "log.csv", index=False)
        rows[:300].assign(click=1 - rows["click"]).to_csv(valid := f"{path}.csv", index=False)
        data = {"train": str(path), "valid": valid, "labels": "click"}
        flags = {"data": data, "train": {"epochs": 1, "batch_size": 200, "validate_every": 1000}}
        return warm_start.configure(out, {}, flags, *map(parse_assignment, assignments))

    return configure


@pytest.fixture(scope="module")
def sources(command, log, tmp_path_factory):
    runs = {name: tmp_path_factory.mktemp(name) for name in ("deepfm", "dlrm")}
    for name, run in runs.items():
        own = [f"model.name={name}", *["tables.statistics=[]"] * (name == "dlrm")]
        train(command(log[:4000], run, *own, "seed=7", "tables.dim=4"), run)
    return runs


@pytest.fixture
def begin(command, tmp_path):
    """A warm-started backend before its first step, its config, and the report."""

    def take_over(source, rows, *assignments):
        config = command(rows, tmp_path / "run", f"warm_start={source}", *assignments)
        earlier = RunFolder(source).read_config()
        config = Dataset(config, earlier).config
        backend = LocalBackend(config)
        return backend, config, warm_start.take_over(earlier, config, backend)

    return take_over


def logits(owner, config, rows):
    return logits_of(owner.model, config.spec.encode(Chunk(pa.record_batch(rows))))


def test_rows_are_those_of_both_days(command, log, sources, tmp_path, capsys):
    today = log[4000:].drop(columns="tags").assign(shop=["a", "b"] * 2000, price=log["price"] * 10)
    source, optimizer = sources["deepfm"], "optimizer.tables.name=adam"
    train(command(today, tmp_path, f"warm_start={source}", optimizer), tmp_path)
    old, new = TrainedRun(source), TrainedRun(tmp_path)
    users = lt.tables(new.model)["user_id"].to_arrow()
    assert users["key"].to_pylist() == sorted(set(lt.keys(log["user_id"].tolist())))
    assert users["count"].to_numpy().sum() == 8000
    assert users["last_step"].to_numpy().max() == 20 + 20
    assert new.config.features["price"] == old.config.features["price"]
    assert (new.config.seed, new.config.tables.dim) == (7, 4)
    report = capsys.readouterr().err
    for line in (
        rf"loaded +table user_id \({log[:4000]['user_id'].nunique():,} rows\)",
        "new +table shop",
        "new +optimizer adam for user_id, in place of adagrad",
        r"new +network, 4 of the 39 inputs of deep\.0\.weight",
        "skipped +table tags: its feature is gone",
        "price +number +inherited",
        "shop +id +text",
    ):
        assert re.search(line, report)


def test_another_seed_leaves_the_tables_their_own(begin, log, sources):
    backend, _, _ = begin(sources["dlrm"], log, "seed=8")
    old = lt.tables(TrainedRun(sources["dlrm"]).model)
    assert all(table.seed == old[name].seed for name, table in lt.tables(backend.model).items())


@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
@pytest.mark.parametrize("change", ["reorder", "add", "drop", "swap"])
def test_each_weight_stays_with_its_feature(begin, log, sources, model, change):
    """The model starts out as yesterday's, with whatever was dropped being missing."""
    rows = log[:500]
    today = {
        "reorder": rows.iloc[:, ::-1],
        "add": pd.concat([rows[["price"]].add_prefix("new_"), rows.assign(shop="a")], axis=1),
        "drop": rows.drop(columns="item_id"),
        "swap": rows.rename(columns={"item_id": "other_id"}),
    }[change]
    backend, config, _ = begin(sources[model], today)
    old = TrainedRun(sources[model])
    expected = logits(old, old.config, rows if "item_id" in today else rows.assign(item_id=None))
    np.testing.assert_allclose(logits(backend, config, today), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_a_new_feature_is_learned(command, log, sources, tmp_path, model):
    today = log[4000:].assign(hint=log["click"].map({0: "no", 1: "yes"}))
    config = command(
        today, tmp_path, f"warm_start={sources[model]}", "train.epochs=5", "data.valid=[]"
    )
    with pytest.warns(lt.errors.LongtailWarning, match="'hint' alone predicts"):
        assert train(config, tmp_path).valid.metrics["click"].auc > 0.99


def test_the_optimizer_keeps_its_moments_but_takes_todays_rate(begin, log, sources):
    backend, _, _ = begin(sources["deepfm"], log.iloc[:, ::-1], "optimizer.dense.lr=0.5")
    dense = backend.optimizers[-1]
    assert dense.param_groups[0]["lr"] == 0.5
    assert all(dense.state[each]["step"] == 20 for each in backend.model.parameters())


@pytest.mark.parametrize("change", ["kind='id'", "kind='number', boundaries=[10, 20]"])
def test_a_feature_whose_keys_mean_something_else_starts_afresh(begin, log, sources, change):
    backend, _, report = begin(sources["deepfm"], log.round(), f"features.price={{{change}}}")
    assert table_rows(backend)["price"] == table_rows(backend)["price.wide"] == 0
    assert "another kind or other boundaries" in report.skipped["table price"]


def test_another_compact_layout_starts_afresh_in_the_network_too(begin, log, sources):
    hashed = "tables.features.item_id.compact={kind='hashed', buckets=50}"
    _, _, report = begin(sources["deepfm"], log, hashed)
    assert {"table item_id.hashed", "network, 4 of the 37 inputs of deep.0.weight"} < {*report.new}
    assert "table item_id" in report.skipped


def test_a_new_file_of_vectors_is_not_reported_as_loaded(begin, log, sources):
    _, _, report = begin(sources["deepfm"], log, "tables.features.item_id.vectors=/items.parquet")
    assert report.skipped == {"table item_id": "its rows now come from /items.parquet"}


def test_a_config_file_replaces_a_section_and_a_flag_one_key(sources, tmp_path):
    flags = {"data": {"train": "log.csv", "labels": "click"}, "warm_start": str(sources["dlrm"])}
    config = warm_start.configure(
        tmp_path, {"tables": {"init_std": 1}}, flags, {"model": {"top": [8]}}
    )
    assert (config.tables.dim, config.model.name, config.model.top) == (16, "dlrm", (8,))


@pytest.mark.filterwarnings("ignore:column .price. alone predicts")
def test_the_same_labels_in_another_order_are_refused(begin, command, log, tmp_path):
    source = tmp_path / "source"
    train(command(log[:400], source, "data.labels=['click', 'cheap']"), source)
    with pytest.raises(InvalidValueError, match="name them in the same order"):
        begin(source, log, "data.labels=['cheap', 'click']")


def test_naming_a_kind_again_keeps_the_fitted_feature(begin, log, sources):
    _, config, report = begin(sources["deepfm"], log[7000:], "features.price.kind=number")
    assert config.features == RunFolder(sources["deepfm"]).read_config().features
    assert not report.differences()


@pytest.mark.parametrize("change", ["model.name=dlrm", "model.hidden=[256]"])
def test_another_network_keeps_the_tables(begin, log, sources, change):
    backend, _, report = begin(sources["deepfm"], log, change)
    assert table_rows(backend)["user_id"] == log[:4000]["user_id"].nunique()
    assert "network" in report.new
    assert "network" in report.skipped


def test_dlrm_may_lose_all_its_numbers(command, log, sources, tmp_path, capsys):
    today = log.drop(columns=["price", "weight", "cheap"])
    train(command(today, tmp_path, f"warm_start={sources['dlrm']}"), tmp_path)
    assert "network, bottom: no longer needed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "item"),
    [([], ("item_id", "brand")), (["model.item=['item_id', 'weight']"], ("item_id", "weight"))],
    ids=["inferred", "set"],
)
def test_roles_follow_todays_columns(begin, command, log, tmp_path, given, item):
    source, rows = (
        tmp_path / "source",
        log[:400][["user_id", "item_id", "weight", "device", "click"]],
    )
    train(command(rows, source, "model.name=dssm", *given), source)
    _, config, report = begin(source, rows.drop(columns="device").assign(brand=["a", "b"] * 200))
    assert config.model.item == item
    assert "network, with its optimizer's state" in report.loaded


def test_a_users_own_network_says_what_it_cannot_carry_over(begin, command, log, tmp_path):
    source, rows = tmp_path / "source", log[:400]
    train(command(rows, source, "model.name=plain.zoo:PlainModule"), source)
    backend, config, _ = begin(source, rows.iloc[:, ::-1])
    expected = logits(old := TrainedRun(source), old.config, rows)
    np.testing.assert_allclose(logits(backend, config, rows), expected, atol=1e-5)
    _, _, report = begin(source, rows.rename(columns={"item_id": "other_id"}))
    assert "longtail.models.Linear" in report.skipped["network, own.first.weight"]


def test_an_output_follows_its_label(begin, log, sources):
    source, today = sources["dlrm"], log[:500].eval("dear = ~cheap")
    backend, config, _ = begin(source, today, "data.labels=['dear', 'click']")
    expected = logits(old := TrainedRun(source), old.config, today)
    np.testing.assert_allclose(logits(backend, config, today)[:, 1:], expected, atol=1e-5)


def test_first_order_weights_are_not_handed_to_another_label(begin, log, sources):
    backend, _, report = begin(sources["deepfm"], log, "data.labels=cheap")
    assert table_rows(backend)["user_id.wide"] == 0 < table_rows(backend)["user_id"]
    assert "other labels" in report.skipped["table user_id.wide"]


def test_another_width_is_refused_before_a_folder_is_made(command, log, sources, tmp_path):
    config = command(log, tmp_path / "run", f"warm_start={sources['dlrm']}", "tables.dim=8")
    with pytest.raises(InvalidValueError, match=r"'user_id' has dim 4 in .* at dim 8"):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_source_whose_config_was_edited_is_refused(begin, log, sources, tmp_path):
    config = shutil.copytree(sources["deepfm"], tmp_path / "source") / "config.toml"
    config.write_text(config.read_text().replace("    128,", "    64,"))
    with pytest.raises(CheckpointError, match="undo the edit"):
        begin(config.parent, log)


def test_it_resumes_without_its_source(log, logs, sources, interrupt, outcome, tmp_path):
    source = shutil.copytree(sources["deepfm"], tmp_path / "source")
    log[4000:].drop(columns=["weight", "cheap"]).to_csv(path := tmp_path / "log.csv", index=False)
    flags = {"data": {"train": str(path), "labels": "click"}, "warm_start": str(source)}
    whole, run = tmp_path / "whole", tmp_path / "run"
    train(warm_start.configure(whole, {}, flags), whole)
    interrupt(warm_start.configure(run, {}, flags), run, 2)
    shutil.rmtree(source)
    interrupt(warm_start.configure(run, {}, flags), run, 9)
    train(warm_start.configure(run, read_layer(run / "config.toml")), run)
    assert outcome(run) == outcome(whole)
