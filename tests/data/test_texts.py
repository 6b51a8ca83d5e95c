"""The text of ids, which a batch carries beside their keys for tables that keep it."""

import numpy as np
import pyarrow as pa
import pytest

from longtail.data.batch import Batch
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList, Number


@pytest.mark.parametrize(
    ("feature", "cells", "texts"),
    [
        (Id(), ["猫", "", None, "7"], ["猫".encode(), b"7"]),
        (Id(), pa.array(["a", None, "a"]).dictionary_encode(), [b"a", b"a"]),
        (Id(), pa.array([b"\xff\x00"], pa.binary(2)), [b"\xff\x00"]),
        (Id(), [True, None, False], [b"true", b"false"]),
        (Id(), [1.0, float("nan"), 2.0], [None, None]),
        (IdList(), ["a | b||", None, "c"], [b"a", b"b", b"c"]),
        (IdList(), [["a", None], [], ["b"]], [b"a", b"b"]),
        (Number(mean=0, std=1, boundaries=()), ["1.5", "NA"], [None, None]),
    ],
)
def test_each_key_has_the_text_that_it_came_from(feature, cells, texts):
    spec, chunk = FeatureSpec(features={"x": feature}), Chunk(pa.record_batch({"x": cells}))
    assert spec.encode(chunk, texts=["x"]).texts.to_pylist() == texts
    assert spec.encode(chunk).texts is None


def test_texts_follow_their_keys_through_take_and_concatenate():
    spec = FeatureSpec(features={"other": Id(), "tags": IdList()})
    rows = pa.record_batch({"other": ["p", "q", "r"], "tags": ["a|b", "", "c"]})
    batch = spec.encode(Chunk(rows), texts=["tags"])
    joined = Batch.concatenate([batch.take(np.array([2, 1])), batch.take(np.array([0]))])
    assert joined.texts.to_pylist() == [None, None, None, b"c", b"a", b"b"]
