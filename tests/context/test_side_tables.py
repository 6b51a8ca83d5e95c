"""Side tables as people have them, and what is said of those that cannot be joined."""

import numpy as np
import pandas as pd
import pytest
from plain.context import SMALL, joined, scores

import longtail as lt
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun


@pytest.fixture
def join(files):
    """Trains with one table of items, which is written as CSV, and with no history."""

    def run(items, spec="{}", csv=None, **flags):
        items.to_csv(path := files.folder / "side.csv", index=False, **csv or {})
        return files.run(**{"join": spec.format(path), "user": None, "item": None} | flags)

    return run


def features(run):
    return list(TrainedRun(run).config.features)


def test_a_repeated_key_is_named(files, join):
    twice = pd.concat([files.items, files.items[3:4]])
    with pytest.raises(
        InvalidValueError, match=r"side.csv, line 82 repeats the item_id '21', with"
    ):
        join(twice.assign(price=np.arange(len(twice)) / 2))
    assert not (files.folder / "run").exists()
    with pytest.warns(LongtailWarning, match="line 82 repeats the item_id '21'; the values are"):
        join(twice)


@pytest.mark.parametrize("spelling", ["{:05d}", "item-{}", "I{}"])
def test_keys_that_are_spelt_another_way_are_named(files, join, spelling):
    items = files.items.assign(item_id=files.items.item_id.map(spelling.format))
    with pytest.raises(InvalidValueError, match=r"of 0% .* written another way there, as '\d+' is"):
        join(items)
    with pytest.warns(
        LongtailWarning, match=r"of 9\d% .*: \d% of its keys are written another way"
    ):
        join(pd.concat([items[:4], files.items[4:]]))


def test_a_low_match_rate_is_named_and_none_is_refused(files, join):
    with pytest.raises(InvalidValueError, match="of 0% of the log's rows: the other keys, such as"):
        join(files.items.assign(item_id=files.items.item_id + 1))
    with pytest.warns(LongtailWarning, match=r"has the item_id of [45]\d% of the log's rows"):
        join(files.items[:40])


@pytest.mark.parametrize(
    ("change", "spec", "message"),
    [
        (lambda t: t.assign(slot="top"), "{}", "both have 'item_id', 'slot'; name the key"),
        (lambda t: t.rename(columns={"item_id": "sku"}), "{}", "have no column in common"),
        (lambda t: t.rename(columns={"item_id": "sku"}), "item_id={}", "has no column 'item_id'"),
        (lambda t: t, "item={}", "has no column 'item' to join .* did you mean 'item_id'"),
        (lambda t: t[:0], "{}", "side.csv has no rows"),
        (lambda t: t[["item_id"]], "{}", "no column of .*side.csv is a feature"),
        (lambda t: t.assign(price=["x", *t.price[1:]]), "{}", "side.csv, line 2, column 'price'"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused(files, join, change, spec, message):
    with pytest.raises(InvalidValueError, match=message):
        join(change(files.items), spec)


@pytest.mark.parametrize(
    ("rename", "spec", "csv"),
    [
        ("Item ID", "{}", {}),
        ("id", "item_id={}", {}),
        ("sku", "item_id:sku={}", {}),
        ("item_id", "{}", {"sep": ";", "decimal": ","}),
        ("item_id", "{}", {"encoding": "utf-16"}),
    ],
)
def test_a_table_reads_as_a_clean_one_does(files, join, rename, spec, csv):
    files.train.assign(share=files.train["at"] % 7 / 8).to_csv(
        files.folder / "train.csv", index=False
    )
    clean = join(files.items, out="clean", valid=None)
    run = join(files.items.rename(columns={"item_id": rename})[::-1], spec, csv, valid=None)
    rows = files.test.assign(share=0.5)
    np.testing.assert_array_equal(scores(run, rows), scores(clean, rows))


def exported(files, run, join):
    run.export(files.folder / "bundle", join=join)
    return lt.Predictor(files.folder / "bundle")


def assert_has(model, rows, *tables):
    whole = joined(rows, *tables)
    np.testing.assert_array_equal(scores(model, rows), scores(model, whole))


def test_a_newer_edition_with_no_header_must_have_the_same_fields(files, join):
    run = join(files.items, "item_id:column_1={}", {"header": False})
    files.items.iloc[:, [0, 3, 2, 1, 1]].to_csv(
        path := files.folder / "new.csv", header=False, index=False
    )
    with pytest.raises(InvalidValueError, match="rows of 5 fields, but the training data has 4"):
        exported(files, run, path)


@pytest.mark.parametrize(
    "csv", [{"sep": ";", "decimal": ","}, {"index": True, "index_label": False}]
)
def test_a_newer_edition_is_read_as_the_first_was(files, csv):
    path, csv = files.folder / "side.csv", {"index": False, "float_format": "%.3f"} | csv
    files.items.to_csv(path, **csv)
    run = files.run(join=path)
    newer = files.items.assign(price=np.arange(1001, 1081) / 1000, tags=None)
    newer.to_csv(path, **csv)
    assert_has(exported(files, run, path), files.test, newer)


def test_a_table_that_shows_no_decimal_mark_takes_the_logs(files, join):
    rows = files.train.assign(share=files.train["at"] % 7 / 8)
    rows.to_csv(files.folder / "train.csv", index=False, **(csv := {"sep": ";", "decimal": ","}))
    items = files.items.assign(price=np.arange(1001, 1081) / 1000)
    assert_has(join(items, csv=csv | {"float_format": "%.3f"}, valid=None), rows, items)


def test_a_numbered_key_says_that_words_have_no_header(files, join):
    places = pd.DataFrame({"slot": ["top", "side"], "column_2": ["high", "low"]})
    assert_has(join(places, "slot:column_1={}", {"header": False}), files.test, places)


def test_a_setting_that_a_table_needs_is_named_as_its_own(files, join):
    items = files.items.assign(category=files.items.category + "é")
    with pytest.raises(InvalidValueError, match=r"not UTF-8.*\n.*data.join=.*encoding="):
        join(items, csv={"encoding": "latin-1"})
    table = {"path": str(files.folder / "side.csv"), "key": "item_id", "encoding": "latin-1"}
    assert_has(files.run(join=None, settings=SMALL | {"data.join": [table]}), files.test, items)


@pytest.mark.parametrize("keys", [lambda k: k + 0.5, lambda k: pd.to_datetime(k, unit="D")])
def test_a_key_of_a_type_that_is_no_id_is_named(files, keys):
    with pytest.raises(InvalidValueError, match=r"of the type .*; a key is a whole number or text"):
        files.run(join=files.items.assign(item_id=keys(files.items.item_id)))


def test_a_frames_named_index_is_a_column(files):
    assert_has(files.run(join=files.items.set_index("item_id")), files.test, files.items)


def test_export_finds_the_table_that_a_file_fits_or_asks_which(files):
    users, items = (files.folder / name for name in ("users.csv", "items.csv"))
    files.users[["user_id", "city"]].to_csv(users, header=False, index=False)
    files.items[["item_id", "category"]].to_csv(items, header=False, index=False)
    run = files.run(join=[f"item_id:column_1={items}", f"user_id:column_1={users}"])
    newer = files.users[["user_id"]].assign(**{"user_id.column_2": "Oslo"})
    for path in (users, copy := files.folder / "copy.csv"):
        newer.to_csv(path, header=False, index=False)
    for table in (users, f"user_id={copy}"):
        assert_has(exported(files, run, table), files.test, newer)
    with pytest.raises(InvalidValueError, match="any of 'item_id', 'user_id'; say which"):
        exported(files, run, copy)


def test_export_refreshes_each_join_of_a_file_that_is_joined_twice(files):
    users, rows = (
        files.folder / "users.csv",
        files.train.assign(seller=files.train.user_id.to_numpy()[::-1]),
    )
    files.items.to_csv(items := files.folder / "items.csv", header=False, index=False)
    tables = [
        {"path": str(items), "key": "item_id", "header": [*files.items]},
        str(users),
        f"seller:user_id={users}",
    ]
    run = files.run(data=rows, valid=None, join=None, settings=SMALL | {"data.join": tables})
    files.users.assign(age=20).to_csv(users, index=False)
    predictor, sent = exported(files, run, users), {"user_id.age": 20, "seller.age": 20}
    np.testing.assert_array_equal(scores(predictor, rows), scores(predictor, rows.assign(**sent)))


def test_a_newer_edition_may_name_its_key_as_the_log_does(files, join):
    run = join(files.items.rename(columns={"item_id": "sku"}), "item_id:sku={}")
    newer = files.items.assign(price=2.5)
    assert_has(exported(files, run, newer), files.test, newer)


def test_columns_that_would_be_mistaken_are_named_after_their_key(files):
    users = files.users.assign(name=files.users.city, at=files.users.age, click=files.users.age % 3)
    run = files.run(
        join={"user_id": users, "item_id": files.items.assign(name=files.items.category)}
    )
    assert {"user_id.name", "item_id.name", "user_id.at", "user_id.click"} <= {*features(run)}


def test_a_column_of_both_is_the_logs_in_training_and_the_tables_when_rows_lack_it(files):
    train, valid = (one.assign(price=one["at"] % 9 + 0.5) for one in (files.train, files.valid))
    run = files.run(data=train, valid=valid, join={"item_id": files.items})
    assert TrainedRun(run).config.features["price"].boundaries == tuple(np.arange(1.5, 9))
    whole = joined(files.test, files.items)
    np.testing.assert_array_equal(scores(run, files.test), scores(run, whole))


def test_a_table_may_be_joined_on_a_column_of_an_earlier_one(files):
    cities = pd.DataFrame({"city": ["Oslo", "Lima", "Pune"], "region": ["north", "west", "east"]})
    run = files.run(join=[files.users, cities], ignore="city")
    with pytest.warns(LongtailWarning, match="lacks the city"):
        found = scores(run, files.test)
    assert "region" in features(run)
    np.testing.assert_array_equal(found, scores(run, joined(files.test, files.users, cities)))


def test_only_narrows_the_log_and_the_tables_that_it_names(files):
    run = files.run(only=["slot", "price"])
    assert features(run) == ["user_id", "item_id", "slot", "city", "age", "price", "history"]
    run = files.run("other", ignore=["history", "tags", "item_id"])
    assert features(run) == ["user_id", "slot", "city", "age", "category", "price"]


def test_two_towers_each_get_their_own_table(files):
    users, items = files.users.rename(columns={"city": "brand"}), files.items.assign(age2=1)
    model = TrainedRun(files.run(model="dssm", join=[users, items])).config.model
    assert model.item == ("item_id", "category", "price", "tags")
    assert model.user == ("user_id", "slot", "brand", "age", "history")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"item": None}, "--user and --item go together"),
        ({"user": "userid2"}, "has no column 'userid2'"),
        ({"time": False}, "which events came first.* --time"),
        ({"ignore": "item_id"}, "history is on the table of 'item_id'"),
        ({"settings": {"data.ride_along": "price"}}, "'price', which is no joined id"),
    ],
)
def test_a_history_that_cannot_be_made_is_refused(files, flags, message):
    with pytest.raises(InvalidValueError, match=message):
        files.run(**flags)


def test_validation_rows_need_a_time(files):
    with pytest.raises(InvalidValueError, match="has no column 'at', so its rows' histories"):
        files.run(valid=files.valid.drop(columns="at"))


def test_tables_that_spill_give_the_same_model(files):
    items = files.items.assign(shape=[[n / 7 + i for i in range(300)] for n in range(80)])
    plain, tight = (files.run(n, join=[items], memory=m) for n, m in (("a", None), ("b", "500KiB")))
    assert plain.metrics == tight.metrics
    opened = TrainedRun(tight)
    assert opened.store.tables[0].stats().tiers[-1].rows > 100
    np.testing.assert_array_equal(scores(plain, files.test), scores(tight, files.test))
