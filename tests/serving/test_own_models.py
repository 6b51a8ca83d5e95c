"""`lt.export`."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import longtail as lt

BIG = 2**53 + 1


def filled(dim, **options):
    table = lt.Table(dim, **options)
    table.upsert([*range(20), BIG, "ann"], torch.randn(22, dim))
    return table


class Kitchen(nn.Module):
    """Every way to look up, and every kind of argument."""

    def __init__(self):
        super().__init__()
        items = filled(4)
        self.user = lt.nn.Embedding(filled(3))
        self.history = lt.nn.Embedding(items, padding_key=0)
        self.basket = lt.nn.EmbeddingBag(items, mode="sqrtn", max_norm=1.5)
        self.best = lt.nn.EmbeddingBag(filled(2), mode="max", padding_key=0)
        self.fields = lt.nn.EmbeddingBagCollection({"shop": filled(2), "words": filled(5)}, "mean")
        self.hashed = lt.nn.MultiHashEmbedding(filled(3), filled(3), (7, 5), "mul")
        self.weekday = nn.Embedding(21, 2)
        self.mix = nn.Sequential(nn.Linear(29, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU())
        self.mix[1].running_mean.normal_()
        self.head = nn.Linear(8, 2)

    def forward(
        self, user, history, history_lengths, basket, starts, amounts, more, fields, scale=1.0
    ):
        events = self.history(history) * (history != 0).unsqueeze(2)
        parts = [
            self.user(user),
            events.sum(1) / history_lengths.clamp(min=1).unsqueeze(1),
            self.basket(basket, starts, amounts),
            self.best(history),
            self.fields(fields),
            self.hashed(user),
            self.weekday(more["day"] % 21),
            more["age"].view(user.shape[0], 1) * scale,
            more["place"],
        ]
        hidden = self.mix(torch.cat(parts, 1))
        return {"click": self.head(hidden)[:, 0].sigmoid(), "hidden": hidden, "unused": hidden}


def arguments(rows):
    """By hand, as the model's author would make them."""

    def flat(*names):
        bags = [row[name] for name in names for row in rows]
        starts = np.cumsum([0, *map(len, bags)])
        return torch.from_numpy(lt.keys([key for bag in bags for key in bag])), torch.from_numpy(
            starts
        )

    histories = [row["history"][-6:] for row in rows]
    basket, starts = flat("basket")
    return {
        "user": torch.from_numpy(lt.keys([row["user"] for row in rows])),
        "history": torch.tensor([history + [0] * (6 - len(history)) for history in histories]),
        "history_lengths": torch.tensor(list(map(len, histories))),
        "basket": basket,
        "starts": starts[:-1],
        "amounts": torch.tensor([amount for row in rows for amount in row["amounts"]]),
        "more": {
            name: torch.tensor([row[name] for row in rows]) for name in ("day", "age", "place")
        },
        "fields": lt.Jagged(["shop", "words"], *flat("shop", "words")),
        "scale": 0.5,
    }


def draw(count):
    random = np.random.default_rng(count)

    def ids(size):
        return [[*range(1, 25), BIG, BIG - 1, "ann"][i] for i in random.integers(0, 27, size)]

    return [
        {
            "user": ids(1)[0],
            "history": random.integers(1, 25, (row + 3) % 9).tolist(),
            "basket": ids((row + 2) % 4),
            "amounts": random.uniform(0.1, 3, (row + 2) % 4).tolist(),
            "day": row % 7,
            "age": random.normal(),
            "place": random.normal(size=3).tolist(),
            "shop": ids(1),
            "words": ids(row % 3),
        }
        for row in range(count)
    ]


FEATURES = ["user", "history", "basket", "day", "age", "place", "shop", "words"]


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Kitchen(), tmp_path_factory.mktemp("own") / "bundle"
    state = torch.get_rng_state()
    outputs = ["click", "hidden"]
    assert (
        lt.export(model, path, features=FEATURES, example=arguments(draw(4)), outputs=outputs) == 1
    )
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    return model.eval(), path


@pytest.mark.parametrize("count", [1, 257])
def test_the_bundle_agrees_with_the_model(kitchen, count):
    model, path = kitchen
    with torch.no_grad():
        expected = model(**arguments(draw(count)))
    found = lt.Predictor(path).predict(draw(count))
    assert list(found) == ["click", "hidden"]
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)


def test_shared_columns_give_what_repeated_ones_do(kitchen):
    predictor, rows = lt.Predictor(kitchen[1]), draw(5)
    for shared in (["history", "user", "place"], ["basket", "amounts", "words", "age", "day"]):
        columns = {n: [rows[0][n]] if n in shared else [row[n] for row in rows] for n in rows[0]}
        repeated = [row | {name: rows[0][name] for name in shared} for row in rows]
        found, expected = (predictor.predict(r)["hidden"] for r in (columns, repeated))
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)  # Sums go in another order.


def test_the_network_is_a_plain_onnx_file_that_tells_nothing_of_this_machine(kitchen):
    file = kitchen[1] / "v00000001" / "network0.onnx"
    assert b".py" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    for rows in (1, 257):
        types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
        zeros = {
            i.name: np.zeros([rows, *i.shape[1:]], types[i.type]) for i in session.get_inputs()
        }
        assert [output.shape for output in session.run(None, zeros)] == [(rows, 1), (rows, 8)]


class Raw(nn.Module):
    """Lookups that make their own keys, and a default for empty bags."""

    def __init__(self):
        super().__init__()
        self.words = lt.nn.DelimitedEmbeddingBag(filled(8), " ", weight_separator=":")
        self.price = lt.nn.BucketizedEmbedding(filled(8), [1, 10])
        self.items = lt.nn.EmbeddingBag(filled(8), default_key=3)
        self.day = nn.Embedding(7, 8)

    def forward(self, words, price, items, offsets, new, day):
        dense = self.day(day) * new[:, None] + self.price(price) * price[:, None]
        return self.words(words) + dense + self.items(items, offsets)


def test_modules_that_take_raw_values_are_served_too(tmp_path):
    words, price = ["ann:2 5", None, "7"], [0.5, 3.0, 20.0]
    example = words, torch.tensor(price), torch.tensor([1, 2, 4]), torch.tensor([0, 2, 2])
    flags = {"new": [True, False, True], "day": [6, 0, 3]}
    example += tuple(map(torch.tensor, flags.values()))
    model, features = Raw().eval(), ["words", "price", "items", *flags]
    lt.export(model, tmp_path, features=features, example=example, outputs="sum")
    rows = {"words": words, "price": price, "items": [[1, 2], [], [4]]} | flags
    with pytest.raises(ValueError, match=r"cannot take these values.*7"):
        lt.Predictor(tmp_path).predict(rows | {"day": 7})
    with torch.no_grad():
        np.testing.assert_allclose(
            lt.Predictor(tmp_path).predict(rows)["sum"], model(*example), atol=1e-5
        )


class Small(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.ids, self.bag, self.run = (
            lt.nn.Embedding(filled(2)),
            lt.nn.EmbeddingBag(filled(2)),
            run,
        )

    def forward(self, user, items, offsets):
        return self.run(self, user, items, offsets) + self.bag(items, offsets)


def _in_place(model, user, *_):
    return model.ids(user.remainder_(2))


def _with_a_count(model, user, *_):
    model.calls = getattr(model, "calls", 0) + 1
    return model.ids(user) * model.calls


def _plain(model, user, *_):
    return model.ids(user)


EXAMPLE = torch.tensor([5, 6, 7]), torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2])


@pytest.mark.parametrize(
    ("run", "changes", "message"),
    [
        (lambda m, user, *_: m.ids(user % 10), {}, "keys of 'ids' are computed inside forward"),
        (_in_place, {}, "keys of 'ids' are computed inside forward"),
        (
            lambda m, u, items, o: m.ids(u) + m.bag(items, o * 1),
            {},
            "offsets of 'bag' are computed",
        ),
        (lambda m, u, _, o: m.ids(u) * torch.diff(o).sum(), {}, "forward computes with 'offsets'"),
        (lambda m, u, *_: m.ids(u) if u.sum() > 0 else 0, {}, "must not branch on values"),
        (lambda m, u, *_: m.ids(u).view(len(u), 2), {}, r"Write x.shape\[0\] for len\(x\)"),
        (lambda m, u, *_: m.ids(u).softmax(0), {}, "must not depend on other rows"),
        (
            lambda m, u, *_: m.ids(u).sum(1),
            {"example": (torch.ones(3, 2).long(), *EXAMPLE[1:])},
            "has a row for 0",
        ),
        (_with_a_count, {}, "'a' is off by .* so nothing was written"),
        (lambda m, u, *_: m.ids(u) / 0, {}, "not finite"),
        (_plain, {"features": ["items"]}, "looks up 'user'; add that name to features"),
        (_plain, {"features": ["user", "items", "usr"]}, "carries the feature 'usr'; did you mean"),
        (_plain, {"features": {"user": "di", "items": "id_list"}}, "features are wrong"),
        (
            _plain,
            {"outputs": ["a", "b", "c"]},
            r"has 3 names, but forward returns tensors of widths \[2\]",
        ),
        (_plain, {"example": EXAMPLE[:2]}, "example must be the arguments of forward"),
        (_plain, {"quantize": "int4"}, "cannot quantize to 'int4'"),
    ],
)
def test_what_cannot_be_served_is_refused_and_nothing_is_written(run, changes, message, tmp_path):
    settings = {"features": ["user", "items"], "example": EXAMPLE, "outputs": ["a", "b"]} | changes
    with pytest.raises(lt.LongtailError, match=message):
        lt.export(Small(run), tmp_path / "bundle", **settings)
    assert not (tmp_path / "bundle").exists()
    assert EXAMPLE[0].tolist() == [5, 6, 7]
