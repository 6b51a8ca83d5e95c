"""Logs as people have them give the right model, with no settings."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from plain.shop import browsing, coin, join, visits

import longtail as lt
from longtail.data.kinds import GAP
from longtail.errors import LongtailWarning
from longtail.run.folder import RunFolder


def features(run):
    return RunFolder(run).read_config().features


def offers(rows, seed=0):
    rng = np.random.default_rng(seed)
    rebate = rng.normal(scale=3, size=rows).round(3)
    columns = {"item_id": rng.integers(7, size=rows), "page": "p" * 50, "rebate": rebate}
    return pd.DataFrame(columns | {"click": coin(rng, rebate)})


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_number_that_starts_late_is_a_number(shop, name):
    early = offers(105_000).assign(click=np.arange(105_000) % 2).drop(columns="rebate")
    late = offers(25_000, 1)
    path = shop.save(pd.concat([early, late]), name)
    path.write_text(path.read_text().replace(',"rebate":null', ""))
    run = shop.train(path, epochs=1)
    assert features(run)["rebate"].kind == "number"
    assert shop.test(run, offers(3000, 2)) > 0.89


def test_a_log_sorted_by_a_number_is_fitted_to_all_of_it(shop):
    log = offers(150_000).sort_values("rebate")
    edges = np.array(features(shop.train(log, epochs=1))["rebate"].boundaries)
    shares = np.searchsorted(log.rebate, edges) / len(log)
    np.testing.assert_allclose(shares, np.arange(1, 256) / 256, atol=0.005)


def as_text(log, separator="|"):
    return log.assign(hist_items=join(log.hist_items, separator))


def test_signed_numbers_beside_a_history_are_not_its_weights(shop):
    log, rng = browsing(5000), np.random.default_rng(0)
    prices = join(rng.normal(size=len(past)).round(2) for past in log.hist_items)
    log = as_text(log).assign(hist_price=prices)
    run = shop.train(log[:4000])
    assert not features(run)["hist_items"].weighted
    assert features(run)["hist_price"].kind == "number"
    assert shop.test(run, log[4000:]) > 0.87


@pytest.mark.parametrize(
    ("filler", "side"), [(0, "after"), (-1, "before"), ("<pad>", "after"), (61, "either")]
)
def test_filler_is_no_id(shop, filler, side):
    log = browsing(5000)
    fill = [[filler] * (40 - len(past)) for past in log.hist_items]
    pairs = zip(log.hist_items, fill, strict=True)
    padded = log.assign(
        hist_items=[
            a + b if side == "after" or (side == "either" and a[0] % 2) else b + a for a, b in pairs
        ]
    )
    run = shop.train(as_text(padded[:4000]))
    assert shop.test(run, as_text(log[4000:])) > 0.87
    scores = shop.scores(run, as_text(log[:50]))
    np.testing.assert_array_equal(shop.scores(run, as_text(padded[:50])), scores)
    run.export(shop.folder / "bundle")
    tensors = {"item_id": log.item_id[:50].to_numpy(), "hist_items": [*padded.hist_items[:50]]}
    tensors["hist_items"] = np.array(tensors["hist_items"])
    served = lt.Predictor(shop.folder / "bundle").predict(tensors)["click"]
    np.testing.assert_allclose(served, scores, atol=1e-5)


def test_filler_can_be_set(shop):
    settings = {"features.hist_items": {"kind": "id_list", "padding": 999}}
    run = shop.train(as_text(browsing(500)), settings, epochs=1)
    scores = shop.scores(run, pd.DataFrame({"item_id": 1, "hist_items": ["3|4", "3|999|4|999"]}))
    assert scores[0] == scores[1]


@pytest.mark.filterwarnings("ignore:column .* alone predicts")
def test_lists_of_numbers_of_any_length_train(shop):
    log = pd.DataFrame({"seconds": ["1.5|2.5|0.5", "7.5"] * 200, "click": [1, 0] * 200})
    assert shop.test(shop.train(log), log) == 1


def coded(rows, seed):
    """As a vocabulary numbers categories: the commonest first."""
    rng = np.random.default_rng(seed)
    code = np.exp(rng.uniform(0, np.log(300_000), size=rows)).astype(int)
    click = coin(rng, 1.5 * np.random.default_rng(9).normal(size=300_000)[code])
    return pd.DataFrame({"feat_1": code, "click": click})


def test_category_codes_do_as_well_as_if_they_were_set_to_ids(shop):
    log, test = shop.save(coded(40_000, 0)), coded(20_000, 1)
    by_pattern = shop.train(log, {"features": {"feat_*": {"kind": "id"}}})
    assert features(by_pattern)["feat_1"].kind == "id"
    assert shop.test(shop.train(log), test) > shop.test(by_pattern, test) - 0.01 > 0.66


@pytest.mark.parametrize(
    "values",
    [
        ["2.1", "2.10", "2.3", "2.30"],
        ["(0,5]", "(5,20]", "[20,1k)", "1k+"],
        [5_000_000_001, 5_000_000_042, 5_000_000_003, 5_000_000_044],
    ],
)
@pytest.mark.parametrize("column", ["app_version", "event_count"])
@pytest.mark.filterwarnings("ignore:column .* alone predicts")
def test_values_that_differ_stay_apart(shop, values, column):
    which = np.random.default_rng(0).integers(4, size=2000)
    log = pd.DataFrame({column: np.array(values)[which], "click": which % 2})
    run = shop.train(log)
    assert features(run)[column].kind != "id_list"
    assert shop.test(run, log) == 1


def test_histories_that_run_side_by_side_keep_their_places(shop):
    log = browsing(300)
    kinds = [[item // 10 + 500 for item in past] for past in log.hist_items]
    log = as_text(log).assign(cate_id=log.item_id // 10 + 500, hist_cates=join(kinds))
    spec = RunFolder(shop.train(log, epochs=1)).read_config().spec

    def pairs(items, cates):
        row = {"item_id": [1], "cate_id": [500], "hist_items": [items], "hist_cates": [cates]}
        bags = [spec.encode(row).bag(spec.keyed.index(n))[0] for n in ("hist_items", "hist_cates")]
        return list(zip(*bags, strict=True))

    assert pairs("11|52|33", "501||503") == [(11, 501), (52, GAP), (33, 503)]
    ends = [(11, GAP), (52, 505), (33, GAP)]
    assert pairs("11|52|33", "|505|") == pairs("11|52|33", "|505") == ends
    assert pairs(["", "11", "52", "33", ""], ["", "", "505", "", "", ""]) == ends
    assert pairs("1|" * 60 + "52|33", "500|" * 60 + "505|")[-2:] == ends[1:]


def test_histories_of_other_events_get_no_gaps(shop):
    log = browsing(300).assign(bought_items=join(browsing(300, 1).hist_items))
    found = features(shop.train(as_text(log), epochs=1))
    assert (found["bought_items"].pooling, found["bought_items"].aligned) == ("sequence", False)


def test_a_null_is_a_missing_label_and_not_a_negative(shop):
    log = visits(2000)
    actions = np.where(log.index % 2, "NULL", np.where(log.click, "buy", "view"))
    path = shop.save(log.assign(click=actions))
    with pytest.raises(lt.LongtailError, match="line 3, column 'click'"):
        shop.train(path, positive="click=buy")
    with pytest.warns(LongtailWarning, match="1,000"):
        run = shop.train(path, positive="click=buy", skip_bad_rows=True, epochs=1)
    assert RunFolder(run).read_config().data.rates["click"] == log.click[::2].mean()


def test_the_weights_unit_does_not_matter(shop):
    log = visits(3000)
    one, small = (shop.train(log.assign(w=w), weight="w", epochs=2) for w in (1.0, 1e-6))
    np.testing.assert_allclose(shop.scores(small, log), shop.scores(one, log), atol=1e-5)


@pytest.mark.parametrize("kind", [None, "number"])
def test_a_number_that_never_varied_cannot_move_a_score(shop, kind):
    log = visits(1000).assign(share_count=0)
    run = shop.train(log, kind and {"features.share_count.kind": kind}, epochs=1)
    changed = shop.scores(run, log.assign(share_count=300))
    np.testing.assert_array_equal(changed, shop.scores(run, log))


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize(
    ("usual", "rare", "later"), [(0, 1, 300), (np.nan, 0.25, 75.5), ("de", "fr", "jp")]
)
def test_a_column_that_hardly_varied_hardly_moves_a_score(shop, usual, rare, later, online):
    log, test = visits(4000), visits(3000, 1)
    path = shop.save(
        log.assign(extra=[rare] * 8 * (not online) + [usual] * (4000 - 8 * (not online))),
        "log/a.csv",
    )
    run = shop.train(
        path.parent, {"online.follow": True, "online.stop_when_idle": 0} if online else {}
    )
    with warnings.catch_warnings(action="ignore", category=LongtailWarning):
        before, trained, after = (
            shop.test(run, test.assign(extra=x), "logloss") for x in (usual, rare, later)
        )
    # Eight rows teach a noisy vector, as they would any rare id. A new value may read as that one.
    assert after == pytest.approx(before, abs=0.02) or (not online and after == trained)
    assert after == pytest.approx(before, abs=0.04)


def test_a_day_with_a_few_rows_of_the_next_teaches_no_weekday(shop):
    log = visits(3000)
    run = shop.train(log.assign(date=["2024-03-02"] * 2994 + ["2024-03-03"] * 6), epochs=1)
    assert "date" not in features(run)
    assert RunFolder(run).read_result().valid.rows == pytest.approx(300, abs=50)


def test_skewed_codes_are_not_taken_for_a_quantity(shop):
    rng = np.random.default_rng(0)
    code = rng.permutation(2000)[
        rng.choice(2000, 15_000, p=(p := 1 / np.arange(1, 2001)) / p.sum())
    ]
    log = pd.DataFrame({"f1": code, "click": coin(rng, 1.5 * rng.normal(size=2000)[code])})
    feature = features(shop.train(log, epochs=1))["f1"]
    assert feature.kind == "id" or feature.codes


def described(rows, seed):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(rows, 4)).round(3)
    return pd.DataFrame({"embedding": join(vectors), "click": coin(rng, 2 * vectors[:, 0])})


@pytest.mark.parametrize("cell", ["2147483647|0|0|0", "0|3.4e38|0|0"])
@pytest.mark.parametrize("online", [False, True])
def test_one_number_in_a_list_cannot_spoil_a_model(shop, cell, online):
    log, test = described(6000, 0), described(3000, 1)
    spoilt = log.copy()
    spoilt.loc[2500, "embedding"] = cell
    settings = {"online.follow": True, "online.stop_when_idle": 0} if online else {}
    folders = [shop.save(rows, f"{n}/log.csv").parent for n, rows in enumerate([log, spoilt])]
    clean, found = (shop.test(shop.train(each, settings), test, "logloss") for each in folders)
    assert found == pytest.approx(clean, abs=0.01)


@pytest.mark.parametrize("count", [1, 60])
def test_a_huge_weight_is_a_bad_row(shop, count):
    log = visits(4000)
    path = shop.save(log.assign(w=np.where(log.index.isin(range(2500, 2500 + count)), 1e9, 1)))
    with pytest.raises(lt.LongtailError, match=re.escape(f"{path}, line 2502, column 'w'")):
        shop.train(path, weight="w")
    with pytest.warns(LongtailWarning, match="line 2502"):
        run = shop.train(path, weight="w", skip_bad_rows=True)
    assert shop.test(run, visits(3000, 1), "logloss") < 0.62


@pytest.mark.parametrize("bias", [-4.5, -3, 0, 3])
def test_scores_are_calibrated_at_any_rate(shop, bias):
    log, test = (visits(80_000, seed, users=20, items=20, bias=bias) for seed in (0, 1))
    run = shop.train(log, epochs=2)
    assert shop.test(run, test, "calibration") == pytest.approx(1, abs=0.05)
