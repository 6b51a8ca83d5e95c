"""The core's dense kernels against NumPy, on every instruction set, into memory full of NaN."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from longtail._core import dense

Op, Keep = dense.Op, dense.Keep


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def nans(*shape):
    return np.full(shape, np.nan, np.float32)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (5, 0, 3), (0, 4, 3), (6, 13, 16), (7, 513, 17), (203, 40, 33), (13, 1100, 700)],
)
def test_a_product_is_right_and_the_same_on_any_threads(isa, m, k, n):
    a, b, bias, gate = normal(m, k), normal(k, n), normal(n), normal(m, n)
    expected = np.maximum(a.astype(float) @ b + bias, 0) * (gate > 0)
    results = []
    for turn_a, turn_b, threads, packed in itertools.product([False, True], repeat=4):
        left, right = a.T.copy() if turn_a else a, b.T.copy() if turn_b else b
        results.append(out := nans(m, n))
        packing = dense.Packing() if packed else None
        dense.product(left, turn_a, right, turn_b, bias, True, gate, out, packing, 1 + threads)
        assert_array_equal(out, results[0])
    assert_allclose(results[0], expected, atol=2e-4)


@pytest.mark.skipif(not dense.can_halve(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("k", [0, 1, 2, 31, 32, 33, 129, 1025, 2100])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (0, 3), (6, 16), (7, 17), (203, 65), (13, 700)])
def test_a_halved_product_is_that_of_its_rounded_factors(m, k, n):
    a, b, bias = normal(m, k), normal(k, n), normal(n)
    rounded = [torch.from_numpy(x).bfloat16().double().numpy() for x in (a, b)]
    results = []
    for turn_a, turn_b, threads in itertools.product([False, True], repeat=3):
        # NaN follows each row, so a read past its end would show.
        left, right = (
            np.hstack([x, nans(len(x), 1)]).copy()[:, :-1]
            for x in (a.T if turn_a else a, b.T if turn_b else b)
        )
        results.append(out := nans(m, n))
        dense.product(left, turn_a, right, turn_b, bias, False, None, out, None, 1 + threads, True)
        assert_array_equal(out, results[0])
    assert_allclose(results[0], rounded[0] @ rounded[1] + bias, atol=4e-4)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 0, 5), (1, 4, 0), (1, 3000, 37), (3, 50, 16), (2, 70, 513)]
)
def test_a_chain_broadcasts_stores_and_sums(isa, shape):
    outer, middle, columns = shape
    x, row = normal(outer, middle, columns + 3)[:, :, 3:], normal(columns)
    mask = normal(outer, 1, columns) > 0
    steps = [(Op.MUL, [0, 1, 0]), (Op.SIGMOID, [4, 4, 4]), (Op.WHERE, [2, 5, 3])]
    results = [(6, Keep.ALL), (6, Keep.COLUMN_SUMS), (4, Keep.ROW_SUMS)]
    outs = [[nans(*shape), nans(columns), nans(outer, middle)] for _ in range(2)]
    for threads, out in enumerate(outs, 1):
        dense.Chain(4, steps, results).run(shape, [x, row, mask], [-2.0], out, threads)
    y = np.where(mask, 1 / (1 + np.exp(-x.astype(float) * row)), -2)
    for one, two, expected in zip(*outs, [y, y.sum((0, 1)), (x * row).sum(2)], strict=True):
        assert_allclose(one, expected, rtol=1e-5, atol=1e-4)
        assert_array_equal(one, two)


def test_the_sigmoid_is_accurate_to_its_ends_and_keeps_nan(isa):
    x = np.float32([*np.linspace(-80, 80, 1001), -np.inf, -200, 200, np.inf, np.nan])
    chain = dense.Chain(1, [(Op.SIGMOID, [0, 0, 0])], [(1, Keep.ALL)])
    chain.run((1, 1, len(x)), [x], [], [out := np.zeros_like(x)], 1)
    assert_allclose(out, 1 / (1 + np.exp(-x.astype(float))), rtol=5e-7, atol=1e-38)


def test_batch_statistics_survive_a_mean_far_from_zero(isa):
    x, out = normal(200, 19) + 1e4, [nans(19) for _ in range(4)]
    dense.batch_statistics(x, np.zeros(19, "f"), np.ones(19, "f"), 0.1, 1e-5, out, 2)
    mean, variance = x.mean(0, float), x.var(0, float)
    expected = [mean, (variance + 1e-5) ** -0.5, 0.1 * mean, 0.9 + 0.1 * variance * 200 / 199]
    assert_allclose(out, expected, rtol=1e-5)


@pytest.mark.parametrize(("count", "dim"), [(1, 1), (8, 16), (17, 7), (27, 33)])
def test_interactions_and_their_gradients(isa, count, dim):
    v, places = normal(50, count, dim), np.random.default_rng(0).integers(count**2, size=40)
    dense.pair_dots(v, places, dots := nans(50, 40), 2)
    assert_allclose(dots, (v @ v.swapaxes(1, 2)).reshape(50, -1)[:, places], atol=1e-4)
    dense.pair_dots_backward(v, places, grad := normal(50, 40), out := nans(*v.shape), 2)
    square = (grad @ np.eye(count**2)[places]).reshape(50, count, count)
    assert_allclose(out, (square + square.swapaxes(1, 2)) @ v, atol=1e-4)
    dense.fm(v, term := nans(50, dim), 2)
    assert_allclose(term, v.sum(1) ** 2 - (v**2).sum(1), atol=2e-4)
    dense.fm_backward(v, grad := normal(50, dim), out := nans(*v.shape), 2)
    assert_allclose(out, 2 * grad[:, None] * (v.sum(1, keepdims=True) - v), atol=1e-4)


def test_arrays_that_do_not_fit_are_refused():
    with pytest.raises(IndexError, match="index 9"):
        dense.pair_dots(normal(2, 3, 4), np.array([9]), nans(2, 1), 1)
    with pytest.raises(ValueError, match="wrong shape"):
        dense.product(
            normal(2, 3), False, normal(4, 5), False, None, False, None, nans(2, 5), None, 1
        )
    with pytest.raises(ValueError, match="unknown value"):
        dense.Chain(1, [(Op.ADD, [0, 1, 0])], [])
