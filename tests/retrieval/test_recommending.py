"""From events to lists: in Python, on the command line and over HTTP."""

import dataclasses
import io
import json
import subprocess

import numpy as np
import pandas as pd
import pytest
from plain.films import figures, film
from serving.handmade import COMMAND, Client, command, serving

import longtail as lt
from longtail.errors import InvalidValueError
from longtail.evaluation.bundles import BundleScorer
from longtail.evaluation.comparison import compare


def texts(found):
    return list(map(str, found.items))


def without_torch(*arguments):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"film": str, "like": str})


@pytest.fixture(scope="module")
def predictor(cinema):
    with lt.Predictor(cinema.bundle) as found:
        yield found


def test_it_learns_what_comes_next(cinema):
    found = cinema.run.evaluate(cinema.test)
    assert found["metrics"]["film"]["ndcg@10"] > 0.8 > 0.2 > found["popularity"]["ndcg@10"]
    assert texts(cinema.run.recommend(history=[film(21), film(22), film(23)], k=1)) == [film(24)]


def test_a_count_from_the_lists_is_what_evaluate_reports(cinema):
    test = cinema.folder / "test.csv"
    lists = csv(without_torch("recommend", cinema.bundle, test, test, "-k", 100))
    assert list(lists) == ["viewer", "rank", "film", "score"]
    assert (lists["rank"] == lists.groupby("viewer").cumcount() + 1).all()
    ranked = lists.groupby("viewer", sort=False).film.agg(list)
    expected = figures(ranked[cinema.test.viewer].tolist(), cinema.test.film, 66)
    reported = json.loads(without_torch("evaluate", cinema.bundle, test, "--json"))
    assert reported["metrics"]["film"] == pytest.approx(expected)
    assert cinema.run.evaluate(test)["metrics"]["film"] == pytest.approx(expected, abs=1e-3)


def test_validation_never_sees_its_own_event(cinema):
    assert cinema.run.evaluate(cinema.valid)["metrics"]["film"] == pytest.approx(
        cinema.run.metrics["film"]
    )
    assert cinema.run.metrics["film"]["hit_rate@10"] > 0.9  # A seen item would be a miss.


def test_a_bundle_and_its_run_agree_and_leave_out_what_was_seen(cinema, predictor):
    known = pd.concat([cinema.train, cinema.valid])
    for viewer, seen in list(known.groupby("viewer").film.agg(list).items())[:20]:
        found = predictor.recommend(viewer, k=100)
        assert set(texts(found)) == set(cinema.films.film) - set(seen)
        assert found == predictor.recommend("someone else", history=seen, k=100)
        np.testing.assert_allclose(
            found.scores, cinema.run.recommend(viewer, k=100).scores, atol=1e-4
        )
        assert len(predictor.recommend(viewer, k=100, include_seen=True).items) == 66


@pytest.mark.parametrize("asked", [{}, {"user": "stranger"}, {"history": ["no such film"]}])
def test_an_unknown_user_gets_the_popular_items(cinema, predictor, asked):
    found, counts = predictor.recommend(**asked), cinema.train.film.value_counts()
    assert found.scores == counts[:10].tolist() == counts[texts(found)].tolist()


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"where": {"genre": "horror"}}, "genre == 'horror'"),
        (
            {"where": {"genre": ["drama", "comedy"], "tags": "t1"}},
            "genre != 'horror' and tags.str.contains('t1')",
        ),
        ({"where": {"length": [0.5, 3]}}, "length in [0.5, 3]"),
        ({"where": {"genre": "western"}}, "length < 0"),
        ({"exclude": ["3", "04", "gone"]}, "film not in ['3', '04']"),
        ({"candidates": [3, "04", "4", "é 5", 3], "exclude": ["é 5"]}, "film in ['3', '04']"),
        ({"candidates": []}, "length < 0"),
    ],
)
def test_filters_are_exact_and_still_fill_k(cinema, predictor, options, allowed):
    every, allowed = (
        texts(predictor.recommend(history=[0], k=100)),
        {*cinema.films.query(allowed).film},
    )
    found = predictor.recommend(history=[0], k=5, **options)
    assert texts(found) == [one for one in every if one in allowed][:5]


def test_filters_tell_apart_values_that_the_model_reads_alike(cinema, tmp_path):
    count = 2000
    films = pd.DataFrame({"film": map(film, range(count)), "state": "on", "stock": 1.0})
    films.loc[[7, 1500], ["state", "stock"]] = [["off", 0], [None, np.nan]]
    films["price"] = np.append(np.arange(count - 2), [1e6, 2e6])
    flags = {"join": films, "epochs": 1, "valid": None}
    run = lt.train(out=tmp_path, **cinema.flags | flags | {"data": cinema.train[:900]})
    assert run._trained.config.features["state"].usual is not False
    for column, value in [
        ("state", "on"),
        ("stock", 1),
        ("price", 1e6),
        ("price", 3e6),
        ("state", None),
        ("stock", None),
    ]:
        expected = films.film[films[column].isna() if value is None else films[column] == value]
        assert set(texts(run.recommend(k=count, where={column: value}))) == set(expected)


def test_an_item_with_no_events_is_placed_by_its_joined_columns(predictor):
    new = [film(n) for n in range(60, 66)]  # Dramas.
    scores = [
        np.mean(predictor.recommend(history=[film(n), film(n + 1)], candidates=new).scores)
        for n in (5, 25, 45)
    ]
    assert scores[0] > max(scores[1:])


def test_similar_items_are_of_one_genre(cinema, predictor):
    found = csv(without_torch("similar", cinema.bundle, film(25), "-k", 3))
    assert (
        found.film.tolist()
        == texts(predictor.similar(film(25), k=3))
        == texts(cinema.run.similar(film(25), k=3))
    )
    assert set(found.film) <= {film(n) for n in range(20, 40)} - {film(25)}
    assert found.score.between(0, 1).all()


def test_a_quantized_bundle_ranks_nearly_alike(cinema, tmp_path):
    cinema.run.export(tmp_path, quantize="int8")
    with BundleScorer(tmp_path) as small:
        found = small.evaluate([cinema.test]).summary()
    expected = cinema.run.evaluate(cinema.test)
    assert found["metrics"]["film"] == pytest.approx(expected["metrics"]["film"], abs=0.02)
    assert found["popularity"] == expected["popularity"]


@pytest.fixture(scope="module")
def server(cinema):
    """With a second model, `likes`, that prefers horror, and comedy on a phone."""
    rng, rows = np.random.default_rng(0), cinema.train.drop(columns="at")
    rows = rows.assign(device=rng.choice(["tv", "phone"], len(rows)))
    genre = rows.film.map(cinema.films.set_index("film").genre)
    rows["liked"] = genre == rows.device.map({"tv": "horror", "phone": "comedy"})
    settings = {"train.tensorboard": False, "model.hidden": [16]}
    out, join = cinema.folder / "likes", cinema.folder / "films.csv"
    lt.train(rows, label="liked", join=join, out=out, epochs=8, settings=settings).export(
        f"{out}-bundle"
    )
    with serving(f"next={cinema.bundle}", f"likes={out}-bundle") as running:
        yield Client(running.url)


def test_each_of_a_servers_processes_recommends_alike(cinema, predictor):
    items = predictor.recommend(history=[film(1)]).items
    with command(cinema.bundle) as server:
        for client in [Client(server.url), Client(server.url)]:
            assert client.send("/recommend", {"history": [film(1)]})[1]["items"] == items


def test_the_server_answers_as_the_predictor_does(server, predictor):
    asked = {"user": "v1", "k": 4, "where": {"tags": ["t1", "t2"]}, "exclude": [3]}
    for path, body, found in [
        ("/recommend", asked, predictor.recommend(**asked)),
        ("/recommend/next", {}, predictor.recommend()),
        ("/similar", {"item": 3, "k": 2}, predictor.similar(3, k=2)),
    ]:
        assert server.send(path, body) == (200, found._asdict() | {"version": 1})


@pytest.mark.parametrize(("device", "genre"), [("tv", "horror"), ("phone", "comedy")])
def test_a_second_model_reorders_what_was_found(server, cinema, device, genre):
    shared = {"device": device}
    _, found = server.send(
        "/recommend", {"user": "v1", "k": 5, "rank_with": "likes", "shared": shared}
    )
    assert set(cinema.films.set_index("film").genre[map(str, found["items"])]) == {genre}
    rows = {"rows": [{"film": one} for one in found["items"]], "shared": shared | {"viewer": "v1"}}
    assert found["scores"] == pytest.approx(
        server.send("/predict/likes", rows)[1]["outputs"]["liked"]
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/recommend", {"k": 10**9}, 400, "`k`"),
        ("/recommend", {"k": "3"}, 400, "`k` must be an integer"),
        ("/recommend", {"where": {"genere": "drama"}}, 400, "'genere'.*did you mean 'genre'"),
        ("/recommend", {"history": [1] * 5001}, 400, "`history` has 5,001 ids"),
        ("/recommend", {"history": [[1], {}]}, 400, "history"),
        ("/recommend", {"usr": "v1"}, 400, "did you mean 'user'"),
        ("/recommend", {"rank_with": "like"}, 404, "did you mean 'likes'"),
        ("/recommend", {"rank_with": "next"}, 400, "needs a model that has a label"),
        ("/recommend", {"rank_with": "likes"}, 400, "no values were given for 'device'"),
        ("/recommend/likes", {}, 400, "no --label"),
        ("/similar", {"item": "gone"}, 400, "knows no film 'gone'"),
    ],
)
def test_a_bad_request_is_named(server, path, body, status, message):
    found, answer = server.send(path, body)
    assert found == status
    assert pd.Series([answer["error"]]).str.contains(message).all(), answer


def test_a_next_item_model_has_nothing_to_predict(cinema):
    with pytest.raises(InvalidValueError, match="use `recommend`"):
        cinema.run.predict(cinema.test)


def test_segments_and_comparisons_agree_with_evaluate(cinema):
    rows = cinema.test.assign(half=np.arange(len(cinema.test)) % 2)
    halves = cinema.run.evaluate(rows, by="half")["segments"]
    for half in halves:
        own = cinema.run.evaluate(rows[rows.half == int(half["value"])])["metrics"]["film"]
        assert half["metrics"]["film"] == pytest.approx({n: own[n] for n in own if n != "coverage"})
    whole = rows.merge(pd.read_csv(cinema.folder / "films.csv")[["film", "genre"]], how="left")
    assert cinema.run.evaluate(rows, by="genre") == cinema.run.evaluate(whole, by="genre")
    scored = cinema.run._trained.row_by_row([rows])[0]
    worse = {"film": dataclasses.replace(scored["film"], values=scored["film"].values + 5)}
    found = compare("abc", [scored, scored, worse])["models"][1:]
    assert [one["metrics"]["film"]["ndcg@10"]["verdict"] for one in found] == ["tie", "worse"]
    with pytest.raises(InvalidValueError, match="no columns to shuffle"):
        cinema.run.explain(rows)
