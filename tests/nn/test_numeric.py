"""`lt.nn.NumericEmbedding`, against each paper's formula for one number at a time."""

import math

import pytest
import torch
from torch.testing import assert_close

import longtail as lt

KINDS = {
    "mlp": {"hidden": [5, 1, 4]},
    "periodic": {"frequencies": 3, "scale": 0.5},
    "autodis": {"buckets": 4, "temperature": 0.5},
}


def plain(kind, weights, x):
    if kind == "mlp":
        *hidden, last = zip(weights[::2], weights[1::2], strict=True)
        for weight, bias in hidden:
            x = torch.tanh(x @ weight + bias[0])
        return x @ last[0] + last[1][0]
    if kind == "periodic":
        (c,), weight, (bias,) = weights
        waves = torch.cat([torch.cos(2 * math.pi * c * x), torch.sin(2 * math.pi * c * x)])
        return torch.relu(waves @ weight + bias)
    vectors, (w,), mix = weights
    h = torch.where(w * x > 0, w * x, 0.01 * w * x)
    return torch.softmax((h @ mix + h) / 0.5, 0) @ vectors


@pytest.mark.parametrize("kind", KINDS)
def test_each_feature_goes_through_its_own_net(kind):
    embedding, x = lt.nn.NumericEmbedding(3, 6, kind, **KINDS[kind]), torch.randn(4, 3)
    weights = list(embedding.parameters())
    rows = [[plain(kind, [w[f] for w in weights], row[[f]]) for f in range(3)] for row in x]
    found, expected = embedding(x), torch.stack(list(map(torch.stack, rows)))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(one.square().sum(), weights) for one in (found, expected)))
    assert_close(embedding(x.view(2, 2, 3)), found.view(2, 2, 3, 6))
    assert embedding(x[:0]).shape == (0, 3, 6)


@pytest.mark.parametrize("kind", KINDS)
def test_its_tables_stand_in_for_it(kind):
    embedding = lt.nn.NumericEmbedding(2, 6, kind, **KINDS[kind])
    x = torch.empty(50, 20, 2).uniform_(-3, 4)
    x[0, 0, 1] = math.nan
    assert_close(embedding.tabulate(-3, 4)(x), embedding(x), atol=1e-5, rtol=0, equal_nan=True)
    assert embedding(x).isnan().sum() == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda make: make(0, 4), "features must be at least 1"),
        (lambda make: make(1, 4, "fourier"), "one of mlp, periodic, autodis"),
        (lambda make: make(1, 4, "periodic", hidden=[3]), "takes frequencies, scale"),
        (lambda make: make(1, 4, hidden=3), "list of widths"),
        (lambda make: make(1, 4, "autodis", temperature=0), "temperature must be above 0"),
        (lambda make: make(2, 4)(torch.zeros(4, 3)), "must end in 2"),
        (lambda make: make(2, 4)(torch.zeros(4, 2).long()), "tensor of floats"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(lt.LongtailError, match=message):
        call(lt.nn.NumericEmbedding)
