"""Joins and histories with resuming, warm starts, ranks, publishing and online training."""

import contextlib
import shutil
import time

import numpy as np
import pandas as pd
import pytest
from plain.cluster import Threads
from plain.context import SMALL, joined, scores, shop
from plain.ranks import on_ranks
from plain.runs import signal_in_step

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.distributed.servers import cluster as servers
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.evaluation.runs import TrainedRun
from longtail.signals import Interrupted
from longtail.training.inputs.live import LiveContext

ONLINE = SMALL | {"online.stop_when_idle": 0, "online.wait": 0.05}
EVICTING = {"tables.features.user_id.evict.capacity.rows": 20}
same = np.testing.assert_array_equal


def assert_knows(model, rows, *tables, events):
    """Its stored tables and histories are these."""
    expected = scores(model, joined(rows, *tables, events=events))
    np.testing.assert_allclose(scores(model, rows), expected, atol=1e-6)


def users_with_histories(run):
    return set(TrainedRun(run).store.histories.keys())


def users_with_rows(run):
    return set(TrainedRun(run).model.tables_of("user_id")[0].to_arrow()["key"].to_pylist())


@pytest.mark.parametrize("warm", [False, True])
def test_a_stopped_run_ends_as_one_that_never_stopped(files, warm):
    flags = {"epochs": 2, "valid": None, "model": "din"}
    if warm:
        source = files.run("source", data=files.train[files.train["at"] < 150], **flags)
        flags |= {"warm_start": source.path, "data": files.known[files.known["at"] >= 150]}
    whole = files.run("whole", **flags)
    with signal_in_step(5), pytest.raises(Interrupted):
        files.run(**flags)
    shutil.rmtree(files.folder / "source", ignore_errors=True)
    run = files.run(**flags)
    assert run.metrics == whole.metrics == files.run(**flags).metrics
    same(scores(run, files.test), scores(whole, files.test))
    events = files.known if warm else files.train
    assert_knows(run, files.test, files.users, files.items, events=events)
    assert not list(files.folder.glob("run/.earlier*"))


def test_a_runs_config_repeats_it_and_a_changed_table_is_no_longer_its_data(files):
    run = files.run(model="din")
    again = lt.train(config=f"{run.path}/config.toml", out=files.folder / "again")
    same(scores(run, files.test), scores(again, files.test))
    files.items.assign(price=1.5).to_csv(files.folder / "items.csv", index=False)
    with pytest.raises(InvalidValueError, match=r"data that has since changed \(.*items.csv"):
        files.run(model="din")


def test_a_warm_start_reads_its_tables_again_or_keeps_those_that_are_gone(files, capfd):
    source, items = files.run(), files.items.assign(price=files.items.price + 5)
    items.to_csv(files.folder / "items.csv", index=False)
    (files.folder / "users.csv").unlink()
    run = lt.train(files.test, out=files.folder / "next", warm_start=source.path, epochs=1)
    assert "users.csv is gone, so the warm start's copy" in capfd.readouterr().err
    events = pd.concat([files.known, files.test])
    assert_knows(run, files.test.drop(columns="at"), files.users, items, events=events)


def test_a_warm_start_knows_the_rows_that_its_source_has_learned(files):
    source = files.run(valid=None)
    run = lt.train(files.train, out=files.folder / "next", warm_start=source.path, epochs=1)
    assert "has learned already" in (files.folder / "next/result.json").read_text()
    assert_knows(run, files.test, events=files.train)


@pytest.mark.parametrize("flag", ["time", "label"])
def test_a_warm_start_leaves_behind_histories_of_another_clock_or_label(files, flag):
    source, log = files.run(), shop(seed=1)[0]
    rows = log.rename(columns={files.flags[flag]: "other"})
    with pytest.warns(LongtailWarning, match="its histories are left behind"):
        run = lt.train(
            rows, out=files.folder / "next", warm_start=source.path, epochs=1, **{flag: "other"}
        )
    asked = files.test.drop(columns="at")
    assert run.predict(asked) == run.predict(joined(asked, events=log))


def test_an_online_run_refuses_an_edition_with_other_fields(files):
    files.items.to_csv(path := files.folder / "items.csv", header=False, index=False)
    flags = streamed(files, files.known) | {"join": f"item_id:column_1={path}"}
    before = scores(files.run(**flags), files.test)
    files.items.iloc[:, [0, 3, 2, 1, 1]].to_csv(path, header=False, index=False)
    with pytest.warns(LongtailWarning, match="stay as they are .* has rows of 5 fields"):
        same(scores(files.run(**flags), files.test), before)


def test_evicted_users_lose_their_histories(files):
    run = files.run(settings=SMALL | EVICTING, publish=files.folder / "bundle")
    assert users_with_histories(run) == users_with_rows(run)
    kept = files.known[np.isin(lt.keys(files.known.user_id.tolist()), [*users_with_rows(run)])]
    assert kept.user_id.nunique() == 20
    assert_knows(lt.Predictor(files.folder / "bundle"), files.test, events=kept)


def test_a_second_run_is_judged_against_the_served_one_by_its_own_tables(files):
    bundle, settings = files.folder / "bundle", SMALL | {"optimizer.auto_shrink": False}
    files.run(publish=bundle, epochs=8, settings=settings)
    served = Bundle(bundle).latest()
    flipped = [one.assign(click=1 - one.click) for one in (files.train, files.valid)]
    with pytest.warns(LongtailWarning, match="held back"):
        files.run("worse", data=flipped[0], valid=flipped[1], join=None, publish=bundle)
    assert Bundle(bundle).latest() == served


def on_a_rank(rank, size, out, flags):
    return lt.train(out=out, **flags).metrics


@pytest.mark.parametrize("online", [False, True])
def test_ranks_look_up_what_one_process_does(files, online):
    bundle, run = files.folder / "bundle", files.folder / "run"
    flags = files.flags | {"publish": bundle, "publish_anyway": True, "settings": SMALL | EVICTING}
    if online:
        flags = flags | streamed(files, files.known) | {"settings": ONLINE | EVICTING}
    first, second = on_ranks(2, on_a_rank, run, flags)
    assert first == second
    assert users_with_rows(run) >= users_with_histories(run) != set()
    assert_knows(lt.Predictor(bundle), files.test, files.users, files.items, events=None)
    by_run = np.concatenate([part["click"] for part in TrainedRun(run).predict([files.test])])
    np.testing.assert_allclose(scores(lt.Predictor(bundle), files.test), by_run, atol=1e-5)


@pytest.mark.parametrize("cluster", ["threads", pytest.param("ray", marks=pytest.mark.slow)])
def test_workers_on_ray_look_up_what_one_process_does(files, cluster, monkeypatch):
    settings = SMALL | {"model.dropout": 0, "train.validate_every": 1000}
    alone = files.run("alone", settings=settings)
    with Threads() as actors:
        if cluster == "threads":
            monkeypatch.setattr(servers, "connected", lambda *_: contextlib.nullcontext(actors))
        run = files.run(settings=settings | {"ray.staleness": 0}, ray="local", workers=1)
    np.testing.assert_allclose(scores(run, files.test), scores(alone, files.test), atol=1e-5)


def streamed(files, rows, name="0"):
    """Adds rows to a folder in order of time, and gives the flags that follow it."""
    (folder := files.folder / "stream").mkdir(exist_ok=True)
    rows.sort_values("at", kind="stable").to_csv(folder / f"{name}.csv", index=False)
    return {"data": folder, "valid": None, "follow": True, "settings": ONLINE}


def test_online_rows_get_the_history_of_their_own_time(files, monkeypatch):
    log, seen, complete = (
        shop(3000, users=3)[0].sort_values("at", kind="stable"),
        [],
        LiveContext.complete,
    )
    monkeypatch.setattr(LiveContext, "complete", lambda *a: seen.append(complete(*a)) or seen[-1])
    run = files.run(**streamed(files, log), batch_size=2048, join=None)
    place = TrainedRun(run).config.spec.keyed.index("history")
    found = [one.tolist() for b in seen for one in np.split(b.bag(place)[0], b.bag(place)[1][1:-1])]
    assert found == joined(log, events=log).history.tolist()


@pytest.mark.parametrize("settings", [{}, EVICTING])
def test_a_stopped_online_run_goes_on_exactly(files, settings):
    flags = streamed(files, files.known) | {"settings": ONLINE | settings, "batch_size": 16}
    whole = files.run("whole", **flags)
    for steps in (3, 40):
        with signal_in_step(steps), pytest.raises(Interrupted):
            files.run(**flags, checkpoint_every=7)
    run = files.run(**flags)
    same(scores(run, files.test), scores(whole, files.test))
    assert users_with_histories(run) <= users_with_rows(run)
    assert (len(users_with_histories(run)) > 20) == (not settings)


def test_deltas_carry_new_events_and_a_table_that_has_changed(files, monkeypatch):
    bundle, items = files.folder / "bundle", files.items.copy()
    items.loc[:9, "price"] = 99.0
    items = pd.concat([items[:-1], items[:1].assign(item_id=1)])
    follow, stages = LiveContext.follow, ["start", "changed", "broken"]

    def change_then_follow(live, now=False):
        if stages and Bundle(bundle).versions() and not now:
            if (stage := stages.pop(0)) == "start":
                items.to_csv(files.folder / "items.csv", index=False)
                streamed(files, files.valid, "1")
            elif stage == "broken":
                (files.folder / "items.csv").write_text("item_id,category,price,tags\n0,toys,1,a\n")
            time.sleep(0.01)
            live._next_look = 0
        return follow(live, now=now)

    monkeypatch.setattr(LiveContext, "follow", change_then_follow)
    flags = streamed(files, files.train) | {"settings": ONLINE | {"online.stop_when_idle": 1.5}}
    with pytest.warns(LongtailWarning, match="items.csv stay as they are .* only 1% of the keys"):
        run = files.run(**flags, publish=bundle, publish_every=0.1, epochs=None)
    manifests = list(Bundle(bundle).manifests().values())
    assert [one.parent is None for one in manifests] == [True] + [False] * (len(manifests) - 1)
    rows = files.test.assign(item_id=np.resize([0, 1, 7, 553, 140], len(files.test)))
    with contextlib.closing(lt.Predictor(bundle)) as predictor:
        assert_knows(predictor, rows, files.users, items, events=files.known)
    with pytest.warns(LongtailWarning, match="lacks the item_id"):
        assert_knows(run, rows, files.users, items, events=files.known)


def test_an_online_run_goes_on_from_a_warm_starts_histories(files):
    source = files.run()
    flags = streamed(files, files.test)
    run = lt.train(**flags, out=files.folder / "live", warm_start=source.path)
    events = pd.concat([files.known, files.test])
    assert_knows(run, files.test.drop(columns="at"), files.users, files.items, events=events)
