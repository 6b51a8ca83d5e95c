"""A reported figure comes from rows that are new to the model, and the latest ones."""

import numpy as np
import pytest
from plain.shop import DAY, START, coin, timed, visits
from training import forking

import longtail as lt
from longtail.errors import LongtailWarning
from longtail.run.folder import RunFolder


def result(run):
    return RunFolder(run).read_result()


def sparse(rows, seed):
    """With so many users that a model which has seen a row scores it far better."""
    return visits(rows, seed, users=2000)


@pytest.mark.parametrize("name", [None, "copy.csv", "copy.csv.gz", "copy.jsonl", "copy.parquet"])
def test_validation_data_in_the_training_folder_is_not_trained_on(shop, capsys, name):
    rows = sparse(1000, 1)
    train, valid = shop.save(sparse(3000, 0), "logs/a.csv"), shop.save(rows, "valid.csv")
    apart = shop.train(train, valid=valid, epochs=2)
    inside = shop.save(rows.sample(frac=1, random_state=0), f"logs/{name or 'valid.csv'}")
    together = shop.train(train.parent, valid=valid if name else inside, epochs=2)
    assert f"Not training on {inside}" in capsys.readouterr().err
    assert result(together).samples == result(apart).samples == 2 * 3000
    assert together.metrics["click"] == pytest.approx(apart.metrics["click"], abs=0.01)


def test_validation_rows_inside_a_training_file_are_not_trained_on(shop):
    log = timed(sparse(4000, 0))
    run = shop.train(log, valid=shop.save(log[3000:]), epochs=1)
    assert result(run).samples == 3000


def test_rows_that_merely_look_alike_are_kept(shop):
    train, valid = (visits(3000, seed, users=5, items=5) for seed in (0, 1))
    assert result(shop.train(train, valid=shop.save(valid), epochs=1)).samples == 3000


def test_nothing_but_validation_data_is_refused(shop):
    log = sparse(1000, 0)
    with pytest.raises(lt.LongtailError, match="all the training data is validation data"):
        shop.train(log, valid=shop.save(log, "valid.parquet"))


def test_copies_and_overlapping_exports_are_read_once(shop):
    log = timed(sparse(3000, 0))
    parts = {"a.csv": log[:2000], "a.csv.gz": log[:2000], "b.parquet": log[1500:]}
    for name, rows in parts.items():
        shop.save(rows, f"logs/{name}")
    assert result(shop.train(shop.folder / "logs", epochs=1)).samples == 3000


def test_exports_that_overlap_are_read_once_whatever_their_folders_say(shop):
    log = timed(sparse(5000, 0))
    for n in range(3):
        shop.save(log[1000 * n : 1000 * n + 3000].assign(batch=n), f"dt=2023-12-0{n + 1}/a.csv")
    found = result(shop.train(sorted(shop.folder.glob("dt=*")), epochs=1))
    assert found.samples == 5000
    assert "latest by timestamp" in found.validated_on


def test_a_log_that_has_each_row_twice_gives_an_honest_figure(shop):
    log = sparse(4000, 0)
    run = shop.train(log.iloc[[*range(4000)] * 2])
    assert run.metrics["click"]["auc"] == pytest.approx(shop.test(run, sparse(4000, 1)), abs=0.06)


def test_a_column_that_starts_in_the_latest_rows_is_learned(shop):
    rng = np.random.default_rng(0)
    rebate = rng.normal(scale=3, size=22_000).round(3)
    log = timed(visits(22_000)).assign(rebate=rebate, click=coin(rng, rebate))
    log.loc[:18_200, "rebate"] = np.nan
    run = shop.train(log[:20_000])
    assert "at random from the latest by timestamp" in result(run).validated_on
    assert shop.test(run, log[20_000:]) > 0.85


@pytest.mark.parametrize("name", ["served_at", "user_action_time", "timestamp_ms_utc"])
def test_the_events_time_is_told_from_that_of_what_came_of_it(shop, name):
    log = timed(visits(2000))
    others = {"click_time": log.timestamp * log.click, "order_time": log.timestamp[::-1].values}
    log = log.assign(**others).rename(columns={"timestamp": name})
    assert (
        f"latest by {name} " in result(shop.train(log, ignore="click_time", epochs=1)).validated_on
    )


def fashions(rows, seed, first_day, days):
    """What is liked changes every day, so a row tells little about later ones."""
    log = timed(visits(rows, seed, items=20), first_day, days)
    mood = np.random.default_rng(3).normal(size=(30, 20))
    day = (log.timestamp - START) // DAY
    click = coin(np.random.default_rng(seed), 2 * mood[day, log.item_id].astype(float))
    return log.assign(item_id=day * 20 + log.item_id, click=click)


def test_the_latest_rows_are_held_out_in_any_order_and_named(shop):
    log = fashions(6000, 0, 0, 10)
    shop.save(log.sample(frac=1, random_state=0), "log.csv")
    done = forking.run(["train", "log.csv", "--label", "click", "--out", "run"], shop.folder)
    which = "600 rows held out as the latest by timestamp (2023-11-24 00:00:00 to 2023-11-24 23:5"
    assert which in done.stdout
    assert which in (shop.folder / "run" / "report.html").read_text()
    assert result(shop.folder / "run").valid.metrics["click"].auc == pytest.approx(0.5, abs=0.08)
    assert shop.train(log, {"data.time": False}).metrics["click"]["auc"] > 0.75


def test_any_numbers_can_order_the_rows(shop):
    log = visits(2000).assign(round=np.arange(2000) % 10)
    run = shop.train(log, time="round", epochs=1)
    assert result(run).valid.rows == 200
    assert "latest by round (9)" in result(run).validated_on


def test_the_day_on_which_a_user_joined_is_not_the_events_time(shop):
    log = visits(2000)
    run = shop.train(log.assign(created_at=START + log.user_id * DAY), epochs=1)
    assert result(run).validated_on == "rows held out at random"


def test_the_final_model_knows_the_held_out_day_but_the_figure_is_from_before(shop):
    log, last_day = fashions(20_000, 0, 0, 10), fashions(2000, 1, 9, 1)
    run = shop.train(log)
    assert run.metrics["click"]["auc"] < 0.58
    assert result(run).held_out_learned == 2000
    assert shop.test(run, last_day) > 0.75
    given = shop.train(log[:18_000], valid=shop.save(log[18_000:]))
    assert result(given).held_out_learned == 0
    with pytest.warns(LongtailWarning, match="knows 0% of the ids of 'item_id'"):
        assert shop.test(given, last_day) < 0.58


def test_a_daily_warm_start_learns_every_row_of_the_day(shop):
    first = shop.train(timed(visits(3000), 0, 1), epochs=1)
    today = timed(visits(3000, 1), 1, 1).assign(user_id=np.arange(3000) // 2 + 1000)
    run = shop.train(today, warm_start=first)
    assert result(run).table_rows["user_id"] == 150 + 1500


@pytest.mark.parametrize("has_time", [False, True])
@pytest.mark.parametrize("source_remains", [False, True])
def test_what_a_warm_starts_source_learned_is_not_held_out(shop, has_time, source_remains):
    log, test = sparse(6000, 0), sparse(4000, 1)
    if has_time:
        log, test = timed(log), timed(test, 10)
    first = shop.train(old := shop.save(log[:5700]))
    if not source_remains:
        old.unlink()
    run = shop.train(log[1000:], warm_start=first)
    assert result(run).validated_on.endswith("and new to the warm start")
    assert result(run).valid.rows <= 300
    assert run.metrics["click"]["auc"] == pytest.approx(shop.test(run, test), abs=0.08)


def test_days_whose_rows_merely_look_alike_do_not_bias_a_chain_of_warm_starts(shop):
    run = shop.train(visits(20_000), epochs=1)
    for day in (1, 2, 3):
        run = shop.train(visits(5000, day), warm_start=run, epochs=1)
        assert result(run).validated_on == "rows held out at random"
        assert run.metrics["click"]["auc"] > 0.7


def with_dwell(log):
    seconds = np.random.default_rng(0).integers(1, 90, size=len(log))
    return log.assign(dwell=log.click * seconds * (log.index % 4 > 0))


def test_a_likely_leak_is_named_before_training_and_in_the_summary(shop):
    shop.save(with_dwell(visits(4000)), "log.csv")
    done = forking.run(["train", "log.csv", "--label", "click", "--out", "run"], shop.folder)
    (leak,) = result(shop.folder / "run").suspects
    assert (leak.column, leak.figure) == ("dwell", pytest.approx(0.875, abs=0.02))
    assert done.stderr.index(str(leak)) < done.stderr.index("epoch 1")
    assert str(leak) in done.stdout


@pytest.mark.parametrize("flags", [{"ignore": "dwell"}, {"only": ["*_id"]}])
def test_a_warm_start_leaves_out_what_its_source_did_and_reads_as_it_did(shop, flags):
    def day(seed):
        log = with_dwell(visits(2000, seed))
        return shop.save(log.assign(click=np.where(log.click, "buy", "view")), sep="^")

    first = shop.train(day(0), {"data.separator": "^"}, positive="click=buy", epochs=1, **flags)
    run = shop.train(day(1), warm_start=first, epochs=1)
    assert list(RunFolder(run).read_config().features) == ["user_id", "item_id"]
    assert 0.6 < run.metrics["click"]["auc"] < 0.85


def test_every_column_is_printed_with_its_use(shop, capsys):
    log = timed(visits(500)).assign(w=2.0, note="x", shares=0, price=np.arange(500) / 7)
    shop.train(log, weight="w", ignore="note", epochs=1)
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    uses = {words[0]: words[1] for words in lines if words and words[0] in log.columns}
    assert uses == {
        **{"user_id": "id", "item_id": "id", "timestamp": "timestamp", "price": "number"},
        **{"click": "label", "w": "weight", "note": "left", "shares": "left"},
    }
