"""Versions of the shelf against a dict, and its index against the scan."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from longtail.bundle.rows import Rows, TableShape, encode
from longtail.errors import LongtailWarning
from longtail.serving.retrieval import index, shelf
from longtail.serving.retrieval.rows import SortedRows
from longtail.serving.retrieval.shelf import Layers

NONE = np.empty(0, np.int64)


def test_changes_apply_in_order_and_leave_the_older_versions_alone(monkeypatch):
    monkeypatch.setattr(shelf, "_FEWEST_APART", 4)
    rng, shape = np.random.default_rng(0), TableShape(name="", dim=2, encoding="float32")
    versions, every = [(Layers(shape), {})], np.arange(-300, 300)
    for number in range(60):
        (rows, plain), changes = versions[-1], []
        plain = dict(plain)
        for removes in rng.random(3) < 0.4:
            keys = rng.choice(every, rng.integers(10) if number else 500, replace=False)
            vectors = rng.integers(-3, 4, (len(keys), 2)).astype(np.float32)  # With many ties.
            changes.append(Rows(0, keys, None if removes else encode(shape, vectors)))
            plain |= dict(zip(keys.tolist(), vectors.tolist(), strict=True))
            plain = {key: row for key, row in plain.items() if not (removes and key in keys)}
        versions.append((rows.changed(changes), plain))
    assert max(len(rows._layers) for rows, _ in versions) > 2
    for rows, plain in versions:
        vectors, found = rows.vectors(every)
        assert every[found].tolist() == rows.whole.keys.tolist() == sorted(plain)
        assert vectors[found].tolist() == [plain[key] for key in sorted(plain)]
        hidden, query = rng.choice(every, 50), np.array([1, -2], np.float32)
        order = sorted(plain.keys() - {*hidden}, key=lambda key: (-query @ plain[key], key))
        assert rows.search(query, 40, hidden, None, exact=True)[0].tolist() == order[:40]
        among = rows.search(query, 9, hidden, every[::3], exact=True)[0]
        assert among.tolist() == [key for key in order if key % 3 == 0][:9]


@pytest.fixture
def large(monkeypatch):
    """Rows in clusters, which count as many; and queries that are like them."""
    monkeypatch.setattr(index, "FEWEST_ROWS", 10_000)
    rng, shape = np.random.default_rng(0), TableShape(name="", dim=16, encoding="int8")
    centres = rng.standard_normal((100, 16), np.float32)
    vectors = centres[rng.integers(100, size=20_300)] + 0.4 * rng.standard_normal(
        (20_300, 16), np.float32
    )
    return Layers.of(SortedRows.of(shape, 2 * np.arange(20_000), vectors[300:])), vectors[:300]


def built(rows, queries):
    for query in queries[: index.SEARCHES]:
        rows.search(query, 10, NONE, None, exact=False)
    (found := rows._layers[0].part.index).builder.join()
    return found


def test_a_small_delta_copies_none_of_the_older_rows(large):
    rows, queries = large
    newer = rows.changed([Rows(0, np.arange(5), encode(rows.shape, queries[:5]))])
    assert newer._layers[0].part is rows._layers[0].part
    assert newer.units._layers[0].part is rows.units._layers[0].part


def test_an_index_finds_what_a_scan_does_and_follows_deltas(large):
    rows, queries = large
    assert len(built(rows, queries).candidates(queries[0], 10, NONE)) < 1000
    lists = [
        [rows.search(q, 10, NONE, None, exact)[0] for exact in (True, False)] for q in queries[100:]
    ]
    assert np.mean([np.isin(*pair) for pair in lists]) >= 0.95

    query = queries[100]
    best = rows.search(query, 2000, NONE, None, exact=True)[0]
    changes = [Rows(0, best[:3], None), Rows(0, np.array([1]), encode(rows.shape, 9 * query[None]))]
    found = rows.changed(changes).search(query, 10, best[3:5], None, exact=False)[0]
    assert (found[0], len(found)) == (1, 10)
    assert not np.isin(found, best[:5]).any()
    assert_array_equal(rows.search(query, 10, best[:1990], None, exact=False)[0], best[1990:])
    assert_array_equal(rows.search(query, 2000, NONE, None, exact=False)[0], best)
    assert_array_equal(rows.search(query, 10, NONE, best[1500:], exact=False)[0], best[1500:1510])


def test_without_faiss_it_says_so_and_scans(large, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.warns(LongtailWarning, match="pip install faiss-cpu"):
        assert built(*large).candidates(large[1][0], 10, NONE) is None
