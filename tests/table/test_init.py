import numpy as np
import pytest
import torch
from plain.state import DIMS, random_keys, see

import longtail as lt


def initial(table, keys):
    with torch.no_grad():
        return lt.nn.Embedding(table)(keys).numpy()


def mix64(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def plain_uniform(seed, key, dim):
    noise = mix64(mix64((seed + 0x9E3779B97F4A7C15) % 2**64) ^ key % 2**64)
    words = [mix32(mix32((c * 0x9E3779B9 + noise) % 2**32) ^ noise >> 32) for c in range(dim)]
    return [((word >> 9) + 0.5) / 2**23 for word in words]


@pytest.mark.parametrize("dim", DIMS)
def test_initial_values_follow_their_formula(isa, dim):
    keys = random_keys(70 if dim < 100 else 7).tolist()
    p = torch.tensor([plain_uniform(5, key, dim) for key in keys], dtype=torch.float64)
    uniform = initial(lt.Table(dim, seed=5, init=lt.init.Uniform(-2, 6)), keys)
    normal = initial(lt.Table(dim, seed=5, init=lt.init.Normal(3)), keys)
    np.testing.assert_allclose(uniform, 8 * p - 2, atol=1e-6)
    np.testing.assert_allclose(normal, 3 * torch.special.ndtri(p), rtol=1e-5, atol=1e-6)


def test_known_initial_values_never_change(isa):
    row = initial(lt.Table(4, seed=1), [42])
    assert row.tobytes().hex() == "6ba0413bd857863ccb820b3c62029e3b"


def test_neighbouring_keys_columns_and_seeds_are_independent_normals():
    keys = np.arange(50_000)
    a, b = (initial(lt.Table(8, seed=seed, init=lt.init.Normal(1)), keys) for seed in (0, 1))
    assert abs(a.mean()) < 0.01
    assert abs(a.std() - 1) < 0.01
    correlations = np.corrcoef(np.hstack([a[1:], a[:-1], b[1:], b[:-1]]).T)
    assert np.abs(correlations - np.eye(32)).max() < 0.025


def test_one_id_has_one_vector_whenever_it_arrives():
    table = lt.Table(5, seed=3)
    first = initial(table, [1, 2, 3, 3])
    assert len(np.unique(first, axis=0)) == 3
    np.testing.assert_array_equal(initial(lt.Table(5, seed=3), [3, 3, 2, 1]), first[::-1])
    see(table, lt.optim.SGD([table], lr=0), [9, 3, 1, 2])
    np.testing.assert_array_equal(table.lookup([1, 2, 3, 3]), first)


def test_torch_manual_seed_governs_and_two_tables_differ():
    torch.manual_seed(7)
    first, second = lt.Table(2).seed, lt.Table(2).seed
    torch.manual_seed(7)
    assert lt.Table(2).seed == first != second


def test_constant():
    assert initial(lt.Table(3, init=lt.init.Constant(0.25)), [1]).tolist() == [[0.25] * 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: lt.init.Normal(-1),
        lambda: lt.init.Normal("1"),
        lambda: lt.init.Uniform(1, 0),
        lambda: lt.init.Constant(float("nan")),
        lambda: lt.init.Constant(1e39),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(lt.LongtailError, match=r"Normal|Uniform|Constant"):
        make()
