"""The core's products and sums, beside NumPy's."""

import itertools

import numpy as np
import pytest
import torch

from longtail._core.serving import Function, Precision, Step, Steps, has_products

FLOAT32 = Precision.float32


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def multiplied(a, b, precision=FLOAT32, bias=None, start=None, threads=1, **more):
    inputs, width = [a] if start is None else [a, start], b.shape[not more.get("transposed")]
    step = Step(0, None if start is None else 1, bias, b, precision, width=width, **more)
    return Steps(len(inputs), [step], [len(inputs)]).run(inputs, threads)[0]


def in_bfloat16(a, b):
    return np.matmul(*(torch.tensor(one).bfloat16().double().numpy() for one in (a, b)))


def in_int8(a, b):
    low, high = a.min(1, keepdims=True, initial=0), a.max(1, keepdims=True, initial=0)
    step, scale = (high - low) / np.float32(255), abs(b).max(0) / np.float32(127)
    rounded = low + step * np.rint((a - low) * (1 / step)).astype(float)
    return rounded @ (scale * np.rint(b / scale).astype(float))


@pytest.mark.parametrize("precision", list(Precision))
def test_a_product_is_that_of_its_rounded_factors(precision, isa):
    plain = {Precision.bfloat16: in_bfloat16, Precision.int8: in_int8}.get(precision, np.matmul)
    plain = plain if has_products(precision) else np.matmul
    for m, k, n in [(1, 33, 64), (1, 5, 3), (7, 64, 65), (101, 1101, 130), (13, 1, 17)]:
        a, b, bias, start = normal(m, k), normal(k, n), normal(n), normal(m, n) * 2
        for found, expected in [
            (multiplied(a, b, precision, bias, relu=True), (plain(a, b) + bias).clip(0)),
            (multiplied(a, b.T.copy(), precision, transposed=True, threads=2), plain(a, b)),
            (multiplied(a, b, precision, start=start), plain(a, b) + start),
            (multiplied(a, b, precision, start=start[:1]), plain(a, b) + start[:1]),
        ]:
            np.testing.assert_allclose(found, expected, atol=3e-4)


@pytest.mark.parametrize("precision", list(Precision))
def test_no_row_affects_another_and_a_bad_one_shows(precision):
    a, b = normal(9, 70), normal(70, 64)
    a[1], a[2, 69], a[3, 0], a[4] = 0, np.nan, np.inf, a[4] * 1e30
    found = multiplied(a, b, precision, relu=True)
    assert np.isfinite(found).all(1).tolist() == [row not in (2, 3) for row in range(9)]
    assert not found[1].any()
    for row in range(9):
        alone = multiplied(a[row : row + 1], b, precision, relu=True)
        np.testing.assert_array_equal(found[row], alone[0])


@pytest.mark.parametrize("distinct", [(1, 3), (2, 5000, 5000, 40, 5000), (5000,), (500,) * 4])
@pytest.mark.parametrize(("rows", "dim"), [(50, 8), (1100, 17)])
def test_repeated_vectors_change_only_the_rounding(rows, dim, distinct, isa):
    random = np.random.default_rng(0)
    fields = [normal(count, dim)[random.integers(count, size=rows)] for count in distinct]
    fields[0][:, :2] = 0  # So that they differ only in what is not hashed.
    a, b, start = np.hstack(fields), normal(dim * len(distinct), 150), normal(rows, 150)
    for given in ({}, {"bias": start[0]}, {"start": start}):
        expected = a @ b + next(iter(given.values()), 0)
        found = multiplied(a, b, dim=dim, relu=True, **given)
        np.testing.assert_allclose(found, expected.clip(0), atol=1e-4)


@pytest.mark.parametrize("width", [1, 15, 16, 17])
def test_sums_read_their_columns_and_leave_a_start_that_is_read_again(width, isa):
    x, start = normal(5, 2 + 3 * width), normal(1, width)
    given = {"bias": None, "weights": None, "precision": FLOAT32, "width": width, "first": 2}
    steps = [
        Step(0, 1, count=3, **given),
        Step(0, 2, count=3, squared=True, **given),
        Step(0, 3, relu=True, **given),
    ]
    sums, last = Steps(2, steps, [2, 4]).run([x, start], 1)
    vectors = x[:, 2:].reshape(5, 3, width)
    np.testing.assert_allclose(sums, vectors.sum(1) + start, atol=1e-5)
    np.testing.assert_allclose(
        last, (sums + (vectors**2).sum(1) + vectors[:, 0]).clip(0), atol=1e-5
    )


def applied(name, x, other=None, bias=None, **more):
    inputs = [x] if other is None else [x, other]
    start, function = None if other is None else 1, Function[name]
    step = Step(0, start, bias, None, FLOAT32, function=function, **more)
    return Steps(len(inputs), [step], [len(inputs)]).run(inputs, 1)[0]


@pytest.mark.parametrize("width", [1, 15, 17])
def test_functions_broadcast_as_numpy_does(width, isa):
    x = abs(normal(5, width)) + 0.1
    parts = [x, x[:1] * 2, x[:, :1] * 3, np.float32([[2]])]
    binary = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    for (name, plain), part in itertools.product((binary | {"Pow": np.power}).items(), parts):
        cases = [(x, {"other": part}, (x, part)), (part, {"other": x}, (part, x))]
        if len(part) == 1:
            cases += [(x, {"bias": part[0]}, (x, part))]
            cases += [(x, {"bias": part[0], "swapped": True}, (part, x))]
        for first, given, operands in cases:
            found = applied(name, first, width=width, **given)
            np.testing.assert_allclose(found, plain(*operands), rtol=1e-6)
    x = normal(5, width) * 10
    np.testing.assert_array_equal(applied("Relu", x, width=width), x.clip(0))
    np.testing.assert_allclose(applied("Sigmoid", x, width=width), 1 / (1 + np.exp(-x)), rtol=1e-6)


@pytest.mark.parametrize("k", [1, 15, 17, 130])
def test_a_product_with_one_column(k, isa):
    a, b, start = normal(7, k), normal(k, 1), normal(7, 1)
    for given in ({}, {"bias": start[0]}, {"start": start}, {"start": start[:1]}):
        expected = a @ b + next(iter(given.values()), 0)
        np.testing.assert_allclose(
            multiplied(a, b, relu=True, **given), expected.clip(0), atol=1e-5
        )
    np.testing.assert_allclose(multiplied(a, b.T, transposed=True), a @ b, atol=1e-5)


def test_sizes_that_do_not_fit_are_refused():
    a, b = normal(3, 4), normal(4, 5)
    for wrong in (
        lambda: multiplied(normal(3, 5), b),
        lambda: applied("Add", a, normal(2, 4), width=4),
        lambda: applied("Add", a, normal(3, 2), width=4),
        lambda: applied("Relu", a, width=5),
        lambda: multiplied(a, b, start=normal(2, 5)),
        lambda: multiplied(a, b, bias=normal(4)),
        lambda: Steps(1, [Step(1, None, None, b, FLOAT32, width=5)], [1]),
        lambda: Steps(1, [Step(0, None, None, None, FLOAT32, width=5)], [1]).run([a], 1),
    ):
        with pytest.raises(ValueError, match=r"fit|late|narrow"):
            wrong()
