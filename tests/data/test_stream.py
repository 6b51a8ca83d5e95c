import numpy as np
import pyarrow as pa
import pytest

from longtail.data.batch import Batch
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList, Number
from longtail.data.stream import shuffled, split_off

SPEC = FeatureSpec(
    features={"n": Id(), "list": IdList(), "x": Number(mean=0, std=1, boundaries=(9,))}
)


def rows(numbers):
    """A batch whose every part follows from its row numbers."""
    numbers = [int(n) for n in numbers]
    lists = pa.array([[n] * (n % 3) for n in numbers], pa.list_(pa.int64()))
    cells = {"n": numbers, "list": lists, "x": numbers, "y": [n % 2 for n in numbers]}
    return SPEC.encode(Chunk(pa.record_batch(cells)), ["y"])


def numbered(batches):
    return [n for batch in batches for n in batch.keys[: len(batch)].tolist()]


def assert_same(left, right):
    np.testing.assert_equal(vars(left), vars(right))


def test_taking_and_joining_rows_equals_encoding_those_rows():
    assert_same(rows(range(20)).take(np.array([17, 3, 3, 4])), rows([17, 3, 3, 4]))
    assert_same(Batch.concatenate([rows([5]), rows([0, 3]), rows([7, 8])]), rows([5, 0, 3, 7, 8]))


@pytest.mark.parametrize("total", [2, 17, 33, 1000, 1001])
@pytest.mark.parametrize("buffer_rows", [1, 100, 10_000])
def test_shuffling_gives_each_row_once_and_whole(total, buffer_rows):
    source = rows(range(total)).split(7)
    batches = list(shuffled(source, batch_size=16, buffer_rows=buffer_rows, seed=[0]))
    assert sorted(numbered(batches)) == list(range(total))
    for batch in batches:
        assert min(total, 8) <= len(batch) <= 16
        assert_same(batch, rows(numbered([batch])))


def test_the_seed_decides_the_order():
    def order(*seed):
        return numbered(shuffled([rows(range(99))], batch_size=8, buffer_rows=50, seed=seed))

    assert order(1, 1) == order(1, 1) != order(1, 2)


@pytest.mark.parametrize("skip", [1, 7, 24, 25, 26])
def test_skipping_batches_leaves_the_rest_as_they_were(skip):
    def order(skip):
        source = rows(range(200)).split(7)
        batches = shuffled(source, batch_size=8, buffer_rows=50, seed=[0], skip=skip)
        return [numbered([batch]) for batch in batches]

    assert order(skip) == order(0)[skip:]


def test_shuffling_holds_no_more_than_its_buffer():
    held = []

    def source():
        for batch in rows(range(5000)).split(10):
            held.append(len(batch))
            assert sum(held) <= 210
            yield batch

    for batch in shuffled(source(), batch_size=16, buffer_rows=200, seed=[0]):
        held.append(-len(batch))
    assert sum(held) == 0


def test_held_out_rows_are_exactly_those_not_trained_on_however_they_are_batched():
    held = numbered(split_off(rows(range(2000)).split(7), 0.1, 5, held=True))
    rest = numbered(split_off(rows(range(2000)).split(500), 0.1, 5, held=False))
    assert sorted(held + rest) == list(range(2000))
    assert 150 < len(held) < 250
