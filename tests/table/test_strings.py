import copy

import numpy as np
import pyarrow as pa
import pytest
from plain.state import see

import longtail as lt
from longtail.table.state import state_of

WORDS = ["a"] * 5 + ["b"] * 2 + ["猫"]


def build():
    return lt.Table(2, admit=lt.admit.Counter(3), keep_strings=True)


def listing(rows):
    return dict(zip(rows["text"].to_pylist(), rows["count"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table: lt.nn.Embedding(table)(np.array(WORDS).reshape(2, 4)),
        lambda table: lt.nn.Embedding(table)([word.encode() for word in WORDS]),
        lambda table: lt.nn.EmbeddingBag(table)(pa.array(WORDS).dictionary_encode(), [0, 3]),
        lambda table: lt.nn.EmbeddingBagCollection({"f": table})(lt.Jagged(["f"], WORDS, [0, 8])),
        lambda table: lt.nn.DynamicDimEmbedding([table, frozen()], 9)(WORDS),
    ],
)
def test_admitted_and_pending_ids_are_listed_as_text_before_and_after_a_reload(tmp_path, look_up):
    table = build()
    optimizer = lt.optim.SGD([table])
    look_up(table).sum().backward()
    optimizer.step()
    lt.save(tmp_path, lt.nn.Embedding(table))
    lt.load(tmp_path, lt.nn.Embedding(loaded := build()))
    for one in (table, loaded, copy.deepcopy(table)):
        assert listing(one.to_arrow()) == {"a": 5}
        assert listing(one.pending()) == {"b": 2, "猫": 1}


def frozen():
    table = lt.Table(1)
    table.trainable = False
    return table


def test_explicit_writers_keep_text_and_numbers_have_none():
    table = build()
    table.upsert(["007", 5], np.zeros((2, 2)))
    table.accumulate(["=x"], np.zeros((1, 2)), False)
    assert listing(table.to_arrow()) == {"007": 0, "=x": 0, None: 0}
    assert "text" not in lt.Table(1).to_arrow().schema.names


def test_texts_of_evicted_and_merely_read_ids_do_not_pile_up():
    table = lt.Table(1, evict=lt.evict.Capacity(100), keep_strings=True)
    optimizer = lt.optim.SGD([table])
    for step in range(100):
        see(table, optimizer, [f"{step}-{n}" for n in range(100)])
    lt.nn.Embedding(table)([f"read-{n}" for n in range(5000)])
    assert len(state_of(table).strings._texts) < 1400
    assert set(listing(table.to_arrow())) == {f"99-{n}" for n in range(100)}
