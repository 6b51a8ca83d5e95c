"""The `[tables]` and `[optimizer]` sections, from the config to the trained tables."""

import math
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch

import longtail as lt
from longtail.config.layers import build_config, parse_assignment
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.training.inputs.dataset import Dataset
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train
from longtail.training.warm_start import configure as configure_warm

SWEEP = "optimizer.auto_shrink=true"
ITEM, USER = "tables.features.item_id", "tables.features.user_id"
SMALL = "model.hidden=[16]"
MIXED = (
    SMALL,
    "tables.admit.min_count=2",
    "tables.dtype=bfloat16",
    "optimizer.tables.shrink=0.001",
    "optimizer.max_grad_norm=1",
    f"{ITEM}.compact={{kind='adaptive', buckets=64}}",
    f"{ITEM}.admit={{kind='bloom', min_count=3, capacity=5000}}",
    f"{ITEM}.keep_strings=true",
    f"{USER}.compact={{kind='dynamic_dim', threshold=3}}",
    f"{USER}.evict.capacity.rows=200",
    "tables.features.device.compact={kind='multi_hash', buckets=[3, 4], combine='concat'}",
    "tables.features.price={dtype='float32', compact={kind='hashed', buckets=20}}",
    "optimizer.features.item_id.name=adam",
    "optimizer.features.user_id.lr=0.05",
    "optimizer.wide={name='ftrl', l1=1e-4}",
)


def tables_of(run):
    return lt.tables(TrainedRun(run).model)


def groups_of(config):
    """By table, its optimizer's class and its group."""
    optimizers = LocalBackend(Dataset(config).config).optimizers[:-1]
    return {
        table.name: (type(optimizer), group)
        for optimizer in optimizers
        for tables, group in zip(optimizer._tables, optimizer.param_groups, strict=True)
        for table in tables
    }


@pytest.fixture(scope="module")
def mixed(configure, tmp_path_factory):
    train(configure(*MIXED), run := tmp_path_factory.mktemp("mixed"))
    return run


@pytest.fixture
def vectors(logs, tmp_path):
    """A file of vectors for 50 of the log's items and for one that it lacks, and its contents."""
    keys = [*pd.read_csv(logs / "train.csv")["item_id"].astype(str).unique()[:50], "unseen"]
    rows = np.random.default_rng(0).normal(0, 0.1, (len(keys), 16)).astype(np.float32)
    pd.DataFrame({"key": keys, "vector": list(rows)}).to_parquet(path := tmp_path / "v.parquet")
    return path, keys, rows


def test_a_features_keys_replace_the_defaults_and_the_rest_are_inherited(mixed):
    tables = tables_of(mixed)
    assert tables["item_id"].admit == tables["item_id.wide"].admit == lt.admit.Bloom(3, 5000)
    assert tables["user_id.block0"].admit == lt.admit.Counter(2)
    assert (tables["item_id"].dtype, tables["price.hashed"].dtype) == ("bfloat16", "float32")
    assert len(tables["user_id.block0"]) == len(tables["user_id.wide"]) == 200
    assert 0 < len(tables["user_id.block1"]) <= 200
    assert (len(tables["item_id.shared"]), len(tables["price.wide.hashed"])) == (64, 20)


def test_the_written_config_repeats_a_run_with_every_option(mixed, outcome, tmp_path):
    train(RunFolder(mixed).read_config(), tmp_path)
    assert outcome(tmp_path) == outcome(mixed)


def test_a_run_with_every_option_resumes_exactly(mixed, configure, interrupt, outcome, tmp_path):
    interrupt(configure(*MIXED), tmp_path, 13)
    train(configure(*MIXED), tmp_path)
    assert outcome(tmp_path) == outcome(mixed)


def test_written_sections_still_follow_the_defaults(mixed):
    written = tomllib.loads((mixed / "config.toml").read_text())
    changes = map(parse_assignment, ["tables.dtype=float16", "optimizer.tables.shrink=0.5"])
    config = build_config(written, *changes)
    assert [config.tables.of(name).dtype for name in ("item_id", "price")] == ["float16", "float32"]
    assert config.optimizer.rule_of("user_id").shrink == 0.5


def test_a_warm_start_keeps_compact_tables_unless_their_keys_change(
    mixed, configure, tmp_path, capsys
):
    data = configure().data.model_dump()
    buckets = parse_assignment("tables.features.price.compact.buckets=7")
    flags = {"warm_start": str(mixed), "data": data, "train": {"epochs": 1}}
    train(configure_warm(tmp_path, {}, flags, buckets), tmp_path)
    before, after = tables_of(mixed), tables_of(tmp_path)
    assert after["item_id.shared"].stats().clock > before["item_id.shared"].stats().clock
    assert len(after["price.hashed"]) == 7
    assert "other `compact` settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"name": "sgd", "weight_decay": 0.001}, lt.optim.SGD),
        ({"name": "adagrad", "shrink": 0.001, "shrink_every": 4}, lt.optim.Adagrad),
        ({"name": "rowwise_adagrad", "initial_accumulator_value": 1e-8}, lt.optim.RowwiseAdagrad),
        ({"name": "adagrad_decay", "accumulator_decay_step": 5}, lt.optim.AdagradDecay),
        ({"name": "adam", "betas": (0.8, 0.99)}, lt.optim.Adam),
        ({"name": "adamw", "weight_decay": 0.1}, lt.optim.AdamW),
        ({"name": "adam_async", "rmsprop": True}, lt.optim.AdamAsync),
        ({"name": "ftrl", "l1": 1e-5, "group_lasso": True}, lt.optim.FTRL),
    ],
)
def test_each_rule_gets_its_settings_and_learns(configure, tmp_path, settings, kind):
    base = configure("optimizer.wide.lr=1e-9").model_dump()
    config = build_config(base, {"optimizer": {"tables": settings}})
    optimizer, group = groups_of(config)["item_id"]
    assert optimizer is kind
    assert all(group[key] == value for key, value in settings.items() if key != "name")
    assert train(config, tmp_path).valid.metrics["click"].auc > 0.58  # Chance is 0.5 ± 0.013.


def test_a_features_rule_inherits_only_from_a_rule_of_its_name(configure):
    groups = groups_of(
        configure(
            "optimizer.tables={name='adamw', lr=0.5, eps=0.25}",
            "optimizer.features.user_id.lr=0.125",
            "optimizer.features.item_id.name=adam",
        )
    )
    seen = {name: (kind, group["lr"], group.get("eps")) for name, (kind, group) in groups.items()}
    assert seen["device"] == (lt.optim.AdamW, 0.5, 0.25)
    assert seen["user_id"] == (lt.optim.AdamW, 0.125, 0.25)
    assert seen["item_id"] == (lt.optim.Adam, 0.001, 1e-8)
    assert seen["item_id.wide"][:2] == (lt.optim.Adagrad, 0.02)


@pytest.mark.parametrize(
    ("assignments", "vectors", "weights"),
    [
        ([], 0.01, 1e-5),
        (["optimizer.auto_shrink=false"], 0, 0),
        (["optimizer.auto_shrink=false", "optimizer.tables.shrink=0.5"], 0.5, 0),
        (["optimizer.tables.shrink=0"], 0, 1e-5),
        (["optimizer.tables.name=adam"], 0, 1e-5),
        ([f"{ITEM}.vectors=v.parquet"], 0, 1e-5),
    ],
)
def test_the_usual_sweep(configure, assignments, vectors, weights):
    groups = groups_of(configure(SWEEP, *assignments))
    assert [groups[name][1]["shrink"] for name in ("item_id", "item_id.wide")] == [vectors, weights]


def test_a_product_of_two_rows_is_not_swept(configure):
    product = f"{ITEM}.compact={{kind='multi_hash', buckets=9, combine='mul'}}"
    groups = groups_of(configure(SWEEP, product))
    assert [groups[name][1]["shrink"] for name in ("item_id.quotient", "user_id")] == [0, 0.01]


def test_a_warm_start_does_not_inherit_the_sweep(configure, tmp_path):
    train(first := configure(SMALL, SWEEP), tmp_path / "first")
    flags = {"warm_start": str(tmp_path / "first"), "data": first.data.model_dump()}
    assert groups_of(configure_warm(tmp_path / "next", {}, flags))["item_id"][1]["shrink"] == 0


def test_clipping_bounds_the_step_of_the_tables(configure):
    plain_sgd = [f"optimizer.{part}={{name='sgd', lr=1}}" for part in ("tables", "wide")]

    def moved(*assignments):
        data = Dataset(configure(*plain_sgd, *assignments))
        torch.manual_seed(0)
        (backend := LocalBackend(data.config)).step(next(data.epoch(1)))
        tables = [table for own in backend.model.wide.tables.values() for table in own]
        return math.hypot(*(np.linalg.norm(t.lookup(t.to_arrow()["key"])) for t in tables))

    assert 0 < moved("optimizer.max_grad_norm=0.01") < 0.01 < moved()


def test_frozen_vectors_stay_as_given_and_their_file_may_go(configure, vectors, tmp_path):
    path, keys, rows = vectors
    frozen = f"{ITEM}={{vectors='{path}', trainable=false}}"
    train(configure(SMALL, frozen, "train.epochs=2"), tmp_path / "run")
    path.unlink()
    model = TrainedRun(tmp_path / "run").model
    tables = lt.tables(model)
    assert len(tables["item_id"]) == len(keys) < len(tables["item_id.wide"])
    np.testing.assert_array_equal(tables["item_id"].lookup(keys), rows)
    batch = next(Dataset(configure()).epoch(1))
    item = model.features.index("item_id")
    in_training = model.train().look_up(batch).embeddings[:, item]
    assert torch.equal(in_training, model.eval().look_up(batch).embeddings[:, item])


def test_given_vectors_train_on_and_a_warm_start_does_not_reset_them(configure, vectors, tmp_path):
    path, keys, rows = vectors
    train(first := configure(SMALL, f"{ITEM}.vectors={path}", "train.epochs=2"), tmp_path / "a")
    trained = tables_of(tmp_path / "a")["item_id"]
    assert (trained.lookup(keys) != rows).any(1).tolist() == [True] * 50 + [False]
    path.unlink()
    flags = {"warm_start": str(tmp_path / "a"), "data": first.data.model_dump()}
    frozen = parse_assignment(f"{ITEM}.trainable=false")
    train(
        configure_warm(tmp_path / "b", {}, flags, {"train": {"epochs": 1}}, frozen), tmp_path / "b"
    )
    assert tables_of(tmp_path / "b")["item_id"].to_arrow() == trained.to_arrow()


def test_kept_strings_survive_the_shuffle_and_the_holdout(configure, logs, tmp_path):
    log = pd.read_csv(logs / "train.csv", dtype=str)
    log["item_id"] = ("é" + log["item_id"]).where(log.index % 7 > 0)
    log["tags"] = [f"t{n % 50} | u{n % 3000}|" for n in log.index]
    log.to_csv(path := tmp_path / "log.csv", index=False)
    data = [f"data.train={path}", "data.valid=[]", "data.shuffle_rows=1000"]
    kept = ["tables.keep_strings=true", f"{USER}.keep_strings=false", "tables.admit.min_count=3"]
    train(configure(SMALL, "features.tags.kind=id_list", *data, *kept), tmp_path / "run")
    tables = tables_of(tmp_path / "run")
    for name in ("item_id", "tags"):
        for rows in (tables[name].to_arrow(), tables[name].pending()):
            assert len(rows) > 0
            assert lt.keys(rows["text"]).tolist() == rows["key"].to_pylist()
    assert "text" not in tables["user_id"].to_arrow().column_names


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("tables.dtype=int8", "tables.dtype cannot be 'int8'"),
        ("tables.admit.mincount=2", "'tables.admit.mincount'; did you mean 'min_count'"),
        ("tables.admit.kind=blom", "tables.admit.kind cannot be 'blom'; did you mean 'bloom'"),
        ("tables.admit={kind='bloom', min_count=2}", "'tables.admit' needs the key 'capacity'"),
        ("tables.admit={kind='bloom', min_count=99999, capacity=9}", "tables.admit: .*at most"),
        ("tables.admit.max_pending=9", "tables.admit: max_pending has no effect"),
        (f"{ITEM}.evict.idel.steps=2", f"'{ITEM}.evict.idel'; did you mean 'idle'"),
        (f"{ITEM}.evict.idle={{steps=1, evry=2}}", "idle.evry'; did you mean 'every'"),
        (
            f"{ITEM}.evict.capacity.rows=0",
            f"{ITEM}.evict.capacity: Capacity's rows must be at least 1",
        ),
        (f"{ITEM}.compact.buckets=2", f"'{ITEM}.compact' needs the key 'kind'"),
        (f"{ITEM}.compact={{kind='adaptive', buckets=2}}", f"{ITEM}: .* set admit.min_count"),
        ("tables.compact={kind='dynamic_dim', threshold=2, widths=[4, 4]}", "tables: .* add up"),
        ("tables.compact={kind='dynamic_dim', threshold=[2, 3]}", "tables.compact: threshold"),
        ("tables={keep_strings=true, compact={kind='hashed', buckets=2}}", "keep_strings=false"),
        (f"{ITEM}={{vectors='v', compact={{kind='hashed', buckets=2}}}}", "remove `vectors`"),
        (f"{ITEM}.vectors=missing.parquet", f"{ITEM}.vectors: .*missing.parquet"),
        (f"{ITEM}.trainable=false", f"no rows, .* set {ITEM}.vectors"),
        (f"{ITEM}.dim=4", f"{ITEM}: .*one width.* tables.dim"),
        ("tables.features.item.dtype=float16", "tables.features names 'item'.* 'item_id'"),
        ("optimizer.features.click.lr=1", "optimizer.features names 'click'"),
        ("optimizer.tables.name=adamm", "optimizer.tables.name .* did you mean 'adam'"),
        ("optimizer.features.item_id.l1=1", "no setting 'optimizer.features.item_id.l1'"),
        ("optimizer.wide={name='ftrl', shrink=1}", "no setting 'optimizer.wide.shrink'"),
        ("optimizer.tables={name='adam', betas=[0.9, 1]}", "optimizer.tables.betas.1 cannot be 1"),
        ("optimizer.tables={name='adam', eps=1e-60}", "optimizer.tables: eps"),
        ("optimizer.max_grad_norm=0", "optimizer.max_grad_norm cannot be 0"),
    ],
)
def test_a_mistake_names_its_key_and_leaves_no_folder(configure, tmp_path, assignment, message):
    with pytest.raises(InvalidValueError, match=message):
        train(configure(assignment), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_vectors_of_another_width_are_refused(configure, vectors, tmp_path):
    with pytest.raises(InvalidValueError, match=rf"{ITEM}\.vectors: .* set tables\.dim=16"):
        train(configure(f"{ITEM}.vectors={vectors[0]}", "tables.dim=8"), tmp_path / "run")


def test_the_section_of_an_absent_feature_passes_if_ignored_or_inherited(configure):
    ignored = Dataset(configure(f"{ITEM}.dtype=float16", "data.ignore=item_id"))
    assert "item_id" not in ignored.config.features
    with pytest.warns(LongtailWarning, match="names 'gone'"):
        Dataset(configure("tables.features.gone.dtype=float16", "warm_start=run"))
