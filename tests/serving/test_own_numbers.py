"""An exported model computes what torch does with integers, float64 and indices, or refuses."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot

import longtail as lt
from longtail.cli.predict import predict

NOW = 1_700_000_000


class Net(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.user = formula, lt.nn.Embedding(lt.Table(1))
        self.days, self.bag = nn.Embedding(7, 1), nn.EmbeddingBag(7, 1)

    def forward(self, user, a, b):
        return self.user(user)[:, 0] + self.formula(self, a, b).float()


def exported(path, formula, dtype=torch.int64, shape=(2,), features=("user", "a", "b")):
    """The model, and a function that scores `a` and `b` with its bundle."""
    model, ones = Net(formula).eval(), torch.ones(shape, dtype=dtype)
    example = torch.tensor([1, 2]), ones, ones.clone()
    lt.export(model, path, features=features, example=example, outputs="y")
    predictor = lt.Predictor(path)
    return model, lambda a, b: predictor.predict({"user": [1], "a": a, "b": b})["y"].tolist()


def test_times_are_subtracted_exactly(tmp_path, capsys):
    _, serve = exported(tmp_path / "bundle", lambda _, a, b: a - b)
    assert serve([NOW + 30, 2**62 + 30, -NOW, 5], [NOW, 2**62, -NOW - 30, None]) == [30, 30, 30, 5]
    assert serve(np.array([NOW + 30, NOW + 1]), [str(NOW)]) == [30, 1]
    (tmp_path / "rows.csv").write_text(f"user,a,b\n1,{NOW + 30},{NOW}\n")
    predict(str(tmp_path / "bundle"), [str(tmp_path / "rows.csv")])
    assert capsys.readouterr().out == "y\n30\n"
    for cell in (2.5, "2.5", "soon", "17e8", 2**63, np.float32(NOW)):
        with pytest.raises(lt.LongtailError, match="'a'"):
            serve(np.array([cell]), [0])


def test_integer_arithmetic_is_torchs(tmp_path):
    def formula(_, a, b):
        return a // 3600 % 24 + (a - b).clamp(-99, 99) * 100 + (a == b) * 0.5 + (a.maximum(b) - b)

    model, serve = exported(tmp_path, formula)
    a = [NOW + 2799, NOW + 2800, -NOW, 1000 * NOW + 1, 2**53 + 1, 2**31 + 5, 2**32]
    b = [NOW + 2799, NOW, 1 - NOW, 1000 * NOW, 2**53, 2**31 - 5, 2**32 - 1]
    assert serve(a, b) == model(torch.tensor([1]), torch.tensor(a), torch.tensor(b)).tolist()


def test_lists_of_integers_are_exact_and_their_type_bounds_them(tmp_path):
    features = {"user": "id", "a": "vector", "b": "number"}
    _, serve = exported(tmp_path, lambda _, a, b: (a - b)[:, 1], torch.int32, (2, 2), features)
    assert serve([[0, NOW + 30], [None, 7]], [[1, NOW], [1, 2]]) == [30, 5]
    with pytest.raises(lt.LongtailError, match=r"'a' has .* to 2,147,483,647"):
        serve([[0, 2**31]], [[0, 0]])


@pytest.mark.parametrize("formula", [lambda _, a, b: a - b, lambda _, a, b: (a / 60).sin() + b * 0])
def test_float64_that_float32_would_spoil_is_refused(tmp_path, formula):
    with pytest.raises(lt.LongtailError, match=r"more digits of 'a'.*int64"):
        exported(tmp_path / "bundle", formula, torch.float64)
    assert not (tmp_path / "bundle").exists()


def test_float64_that_float32_can_carry_is_served(tmp_path):
    _, serve = exported(tmp_path, lambda _, a, b: a.log1p() - b.float().sqrt(), torch.float64)
    assert serve([3e9], [4.0]) == pytest.approx([np.log1p(3e9) - 2])


@pytest.mark.parametrize(
    "formula",
    [
        lambda net, a, b: net.days(a - b)[:, 0],
        lambda net, a, b: net.bag((a - b)[:, None])[:, 0],
        lambda net, a, b: net.days.weight.index_select(0, a - b)[:, 0],
        lambda net, a, b: net.days.weight[:, 0].gather(0, a - b),
        lambda net, a, b: one_hot(a - b, 7).float() @ net.days.weight[:, 0],
        lambda net, a, b: torch.zeros(a.shape[0], 7).scatter(1, (a - b)[:, None], 1.0)[:, 6],
    ],
    ids=["embedding", "bag", "index_select", "gather", "one_hot", "scatter"],
)
def test_an_index_that_torch_refuses_is_refused(tmp_path, formula):
    model, serve = exported(tmp_path, formula)
    expected = model(torch.tensor([1]), torch.tensor([0, 6]), torch.tensor([0, 0])).tolist()
    assert serve([0, 6], [0]) == pytest.approx(expected)
    for index, problem in [(-1, "negative"), (7, "cannot take these values")]:
        with pytest.raises(lt.LongtailError, match=problem):
            serve([index], [0])


def test_brackets_count_a_negative_index_from_the_end_as_in_torch(tmp_path):
    model, serve = exported(tmp_path, lambda net, a, b: net.days.weight[a - b, 0])
    assert serve([-1], [0]) == [model.days.weight[6].item()]
