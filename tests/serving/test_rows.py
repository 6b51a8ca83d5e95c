"""Stored rows, and the views of them, against a dict."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail import LongtailError, _core
from longtail._core.lookup import Mode
from longtail.bundle import rows as stored
from longtail.bundle.rows import Rows, core_shapes, layer_of, shape_for
from longtail.serving.stores.memory import MemoryStore

CONCAT = _core.serving.Combine.concat


def read(shape, layers, keys):
    keys = np.asarray(keys, np.int64)
    lookup = _core.serving.Lookup(
        0, [(0, False, 1, 0)], CONCAT, Mode.sum, True, 0, None, 0, 0, 0, None
    )
    out = np.full((len(keys), shape.dim), np.nan, np.float32)
    plan = _core.serving.Plan(core_shapes([shape]), [lookup])
    plan.run(layers, keys, np.arange(len(keys) + 1), None, len(keys), [out], None)
    return out


def round_trip(vectors, quantize):
    shape, keys = shape_for("t", vectors.shape[1], quantize), np.arange(len(vectors))
    return read(shape, [layer_of([shape], [Rows(0, keys, stored.encode(shape, vectors))])], keys)


def rows_of(shape, values):
    vectors = np.array(list(values.values()), np.float32).reshape(-1, 1).repeat(shape.dim, 1)
    return Rows(0, np.array(list(values), np.int64), stored.encode(shape, vectors))


@pytest.mark.parametrize("dim", [1, 2, 7, 16, 17, 130])
def test_quantized_rows_are_within_their_stated_error(dim, isa):
    random = np.random.default_rng(dim)
    vectors = random.normal(size=(200, dim)) * 10.0 ** random.integers(-3, 4, (200, 1))
    vectors[0], vectors[1], vectors[2] = 0, 0.37, -1234.5
    vectors = vectors.astype(np.float32)
    assert np.array_equal(round_trip(vectors, None), vectors)
    assert np.array_equal(round_trip(vectors, "float16"), vectors.astype(np.float16))
    restored = round_trip(vectors, "int8")
    assert (abs(restored - vectors) <= abs(vectors).max(1, keepdims=True) / 253.9).all()
    np.testing.assert_allclose(restored[:3], vectors[:3], rtol=2e-7)


def test_int8_takes_any_magnitude_and_float16_refuses_what_it_cannot_hold():
    vectors = np.array([[3e38, -1e38], [1e-43, 0], [1e-30, -1e-30]], np.float32)
    np.testing.assert_allclose(round_trip(vectors, "int8"), vectors, rtol=0.01, atol=1e-43)
    with pytest.raises(LongtailError, match=r"'t' holds 3e\+38, too large for float16"):
        round_trip(vectors, "float16")


def test_an_int8_row_of_dim_16_takes_20_bytes():
    shape, n = shape_for("t", 16, "int8"), 10_000
    wide = shape_for("t", 16, None)
    sizes = [
        layer_of([s], [rows_of(s, dict.fromkeys(range(n), 1))]).nbytes() for s in (shape, wide)
    ]
    assert shape.row_bytes == 20
    assert sizes[1] - sizes[0] == n * (64 - 20)


def test_a_repeated_key_is_refused():
    shape = shape_for("t", 2, None)
    twice = Rows(0, np.array([5, 5]), stored.encode(shape, np.ones((2, 2), np.float32)))
    with pytest.raises(LongtailError, match=r"'t'.*repeated"):
        layer_of([shape], [twice])


KEYS = [0, -1, 2**63 - 1, -(2**63), *range(1, 12)]
_changes = st.tuples(
    st.sets(st.sampled_from(KEYS)), st.dictionaries(st.sampled_from(KEYS), st.integers(1, 99))
)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.none() | _changes), max_size=25))
def test_every_live_view_keeps_its_own_rows_through_any_applies_and_releases(script):
    shape = shape_for("t", 3, None)
    start = {key: 100 + i for i, key in enumerate(KEYS[::2])}
    live = [(MemoryStore().load(None, [shape], [rows_of(shape, start)]), start)]
    for pick, change in script:
        view, plain = live[pick % len(live)]
        if change:
            removed, written = change
            delta = [Rows(0, np.array(list(removed), np.int64), None), rows_of(shape, written)]
            kept = {key: value for key, value in plain.items() if key not in removed}
            live.append((view.apply(None, delta), kept | written))
        elif len(live) > 1:
            live.pop(pick % len(live))[0].release()
        for view, plain in live:
            assert read(shape, view.layers(None), KEYS)[:, 0].tolist() == [
                plain.get(key, 0) for key in KEYS
            ]
        if len(live) == 1:
            (base,) = live[0][0].layers(None)
            assert base.size(0) == len(live[0][1])


def test_a_reader_sees_no_change_while_an_overlay_merges():
    shape, keys = shape_for("t", 4, None), np.arange(60_000)
    old = MemoryStore().load(None, [shape], [rows_of(shape, dict.fromkeys(range(30_000), 1))])
    delta = [Rows(0, keys[:10_000], None), rows_of(shape, dict.fromkeys(range(10_000, 60_000), 2))]
    new = old.apply(None, delta)
    merging = threading.Thread(target=old.release)
    merging.start()
    while True:
        over = not merging.is_alive()
        found = read(shape, new.layers(None), keys[::7])[:, 0]
        assert np.array_equal(found, 2 * (keys[::7] >= 10_000))
        if over:
            break
    assert len(new.layers(None)) == 1


@pytest.mark.parametrize("dim", [1, 8, 9, 16, 32])
def test_bags_of_one_key_or_none_are_copied_to_their_columns(dim):
    shape, random = shape_for("t", dim, None), np.random.default_rng(0)
    vectors = random.normal(size=(50, dim)).astype(np.float32)
    layer = layer_of([shape], [Rows(0, np.arange(50), stored.encode(shape, vectors))])
    sizes, keys = random.integers(0, 2, 100), random.integers(0, 70, 100)
    lookup = _core.serving.Lookup(
        0, [(0, False, 1, 0)], CONCAT, Mode.mean, True, 0, None, 0, 2, 0, None
    )
    out, offsets = np.full((100, dim + 3), 7, np.float32), np.cumsum([0, *sizes])
    plan = _core.serving.Plan(core_shapes([shape]), [lookup])
    plan.run([layer], keys[sizes > 0], offsets, None, 100, [out], None)
    assert np.array_equal(out[:, 2:-1], vectors[keys % 50] * (sizes * (keys < 50))[:, None])
    assert (out[:, [0, 1, -1]] == 7).all()


@settings(max_examples=60)
@given(st.lists(st.tuples(_changes, st.none() | _changes, st.booleans()), min_size=1, max_size=4))
def test_a_features_tables_give_their_own_rows_whether_or_not_their_keys_agree(script):
    """A second change of None is the same as the first, so that one search serves both tables."""
    shapes, keys = [shape_for("t", 1, None)] * 2, np.array(KEYS)
    lookups = [
        _core.serving.Lookup(0, [source], CONCAT, Mode.sum, True, 0, None, 0, column, 0, None)
        for column, source in enumerate([(0, False, 1, 0), (1, False, 1, 0), (1, False, 1, 5)] * 2)
    ]
    plan, plain = _core.serving.Plan(core_shapes(shapes), lookups), [{}, {}]
    view = MemoryStore().load(None, shapes, [])
    for first, second, merges in script:
        delta = []
        for table, (removed, written) in enumerate([first, second or first]):
            written = {key: value + 100 * table for key, value in written.items()}
            delta += [Rows(table, np.array(list(removed), np.int64), None)]
            delta += [rows_of(shapes[0], written)._replace(table=table)]
            plain[table] = {k: v for k, v in plain[table].items() if k not in removed} | written
        old, view = view, view.apply(None, delta)
        if merges:
            old.release()
        out = np.empty((len(keys), 6), np.float32)
        plan.run(view.layers(None), keys, np.arange(len(keys) + 1), None, len(keys), [out], None)
        assert out.tolist() == [
            2 * [plain[0].get(key, 0), plain[1].get(key, 0), plain[1].get(key % 2**64 % 5, 0)]
            for key in KEYS
        ]
