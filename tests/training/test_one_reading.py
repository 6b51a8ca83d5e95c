"""A model does not depend on how its log was laid out, nor a score on how its row was sent."""

import numpy as np
import pandas as pd
import pytest
from plain.shop import START, browsing, coin, join
from serving.handmade import Client, serving
from training import forking

import longtail as lt
from longtail.errors import LongtailWarning
from longtail.run.folder import RunFolder


def orders(rows, seed):
    """A column of each kind, and each tells something."""
    rng, log = np.random.default_rng(seed), browsing(rows, seed)
    price, member = rng.lognormal(3, size=rows).round(2), rng.random(rows) < 0.5
    vectors, tab = rng.normal(size=(rows, 3)).round(3), rng.integers(12, size=rows)
    logits = 2 * log.click - 1 + np.log(price) - 3 + vectors[:, 0] + member + tab % 3 - 1.5
    return log.assign(
        price=price,
        embedding=vectors.tolist(),
        member=np.where(rng.random(rows) < 0.2, "maybe", member.astype(str)),
        tab=tab,
        timestamp=START + seed * 10**6 + rng.integers(10**6, size=rows),
        w=rng.uniform(0.5, 2, size=rows).round(2),
        click=coin(rng, logits),
    )


def as_text(log):
    return log.assign(hist_items=join(log.hist_items), embedding=join(log.embedding))


def rescaled(log, factors):
    vectors = (np.array([*log.embedding]) * factors[2:]).tolist()
    return log.assign(price=log.price * factors[0], w=log.w * factors[1], embedding=vectors)


@pytest.mark.parametrize("seed", range(3))
def test_neither_order_nor_files_nor_units_change_the_model(shop, seed):
    rng, log, test = np.random.default_rng(seed), orders(6000, seed), orders(4000, seed + 1)
    factors = 10 ** rng.uniform(-6, 6, size=5)
    by = rng.choice(["price", "click", "item_id", "timestamp"])
    ends = [0, *sorted(rng.integers(1, len(log), size=2)), len(log)]
    for start, stop, format in zip(ends, ends[1:], ["csv", "jsonl", "parquet"], strict=False):
        shop.save(as_text(log[start:stop]), f"parts/{start}.{format}")
    variants = {
        "as it is": (as_text(log), test),
        "shuffled": (as_text(log.sample(frac=1, random_state=seed)), test),
        "sorted": (as_text(log.sort_values(by)), test),
        "split": (shop.folder / "parts", test),
        "rescaled": (as_text(rescaled(log, factors)), rescaled(test, factors)),
    }
    kinds, aucs = {}, {}
    for name, (data, rows) in variants.items():
        run = shop.train(data, weight="w", epochs=4)
        kinds[name] = {n: each.kind for n, each in RunFolder(run).read_config().features.items()}
        aucs[name] = shop.test(run, as_text(rows))
    assert kinds == dict.fromkeys(variants, kinds["as it is"])
    assert aucs == pytest.approx(dict.fromkeys(variants, aucs["as it is"]), abs=0.015)
    assert aucs["as it is"] > 0.77


def as_tensors(rows):
    width = max(map(len, rows.hist_items))
    lists = [[*map(str, past), *[""] * (width - len(past))] for past in rows.hist_items]
    arrays = {name: np.array([*rows[name]]) for name in rows if name != "hist_items"}
    types = {"i": "INT64", "f": "FP64", "U": "BYTES"}
    return [
        {
            "name": name,
            "shape": a.shape,
            "datatype": types[a.dtype.kind],
            "data": a.ravel().tolist(),
        }
        for name, a in (arrays | {"hist_items": np.array(lists)}).items()
    ]


@pytest.mark.parametrize(("seed", "dialect"), [(0, {}), (1, {"sep": ";", "decimal": ","})])
def test_a_row_gets_one_score_however_it_is_sent(shop, seed, dialect):
    run = shop.train(shop.save(as_text(orders(2000, seed)), **dialect), weight="w", epochs=2)
    run.export(bundle := shop.folder / "bundle")
    rows = orders(40, seed + 1).drop(columns=["click", "w"])
    typed = rows.assign(member=[{"True": True, "False": False}.get(m, m) for m in rows.member])
    files = [
        shop.save(as_text(rows), **dialect),
        shop.save(as_text(rows).assign(hist_items=join(rows.hist_items, ","))),
        shop.save(
            as_text(rows).assign(hist_items=[f"{{{e}}}" for e in join(rows.hist_items, ",")])
        ),
        shop.save(typed, "rows.jsonl"),
        shop.save(rows, "rows.parquet"),
    ]
    found = [shop.scores(run, file) for file in files]
    for file in files:
        printed = forking.run(["predict", bundle, file], shop.folder).stdout
        found.append(np.array(printed.split()[1:], float))
    found.append(lt.Predictor(bundle).predict(rows.to_dict("list"))["click"])
    with serving(bundle) as server:
        send = Client(server.url).send
        for each in (typed, as_text(rows).astype(str)):
            found.append(send("/predict", {"rows": each.to_dict("records")})[1]["outputs"]["click"])
        answer = send("/v2/models/model/infer", {"inputs": as_tensors(rows)})[1]
        found.append(answer["outputs"][0]["data"])
    assert np.ptp(found[0]) > 0.3
    np.testing.assert_allclose(found, [found[0]] * len(found), atol=1e-5)


def test_a_decimal_comma_belongs_to_the_model(shop):
    rng = np.random.default_rng(0)
    dear, amounts = rng.integers(2, size=3000), rng.integers(100, 999, size=3000)
    prices = [
        f"{n % 9 + 1}.{n}" if d else f"{n % 20},75" for d, n in zip(dear, amounts, strict=True)
    ]
    log = pd.DataFrame({"price": prices, "site_id": amounts % 3, "click": dear})
    with pytest.warns(LongtailWarning, match="leaks"):
        run = shop.train(shop.save(log, sep=";"))
    run.export(bundle := shop.folder / "bundle")
    rows = [{"price": "2.500", "site_id": 1}]
    found = [
        shop.scores(run, shop.save(pd.DataFrame(rows), sep=";")),
        lt.Predictor(bundle).predict(rows)["click"],
    ]
    with serving(bundle) as server:
        send = Client(server.url).send
        found.append(send("/predict", {"rows": rows})[1]["outputs"]["click"])
        cheap = send("/predict", {"rows": [{"price": 2.5, "site_id": 1}]})[1]["outputs"]["click"]
    assert np.min(found) > 0.75 > 0.25 > cheap[0]


def test_ids_that_have_stopped_matching_are_named(shop):
    log = browsing(2000)
    log = log.assign(hist_items=join(log.hist_items))
    run = shop.train(log, epochs=1)
    run.export(bundle := shop.folder / "bundle")
    other = shop.save(log.assign(item_id="sku-" + log.item_id.astype(str)))
    for command in ("evaluate", "predict"):
        for model in (run.path, bundle):
            errors = forking.run([command, model, other], shop.folder).stderr
            assert "'item_id'" in errors
            assert "'hist_items'" not in errors
