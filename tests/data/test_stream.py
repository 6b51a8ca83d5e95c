"""Batches, shuffling, the cache, and the threads that run them."""

import gc
import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from longtail.data.batch import Batch
from longtail.data.encoding import encoded, with_columns
from longtail.data.epochs import Epochs
from longtail.data.features import FeatureSpec, Id, IdList, Number, Targets
from longtail.data.holdout import Holdout
from longtail.data.packing import pack, unpack
from longtail.data.prefetch import ahead, in_parallel
from longtail.data.shuffle import consecutive_windows, drawn
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning, StorageError

SPEC = FeatureSpec(
    features={
        "n": Id(),
        "list": IdList(weight_separator=":"),
        "x": Number(mean=0, std=1, boundaries=(9,)),
    }
)
TARGETS = Targets(labels=("y",), weight="x", group="n")


def table(numbers):
    """Rows whose every part follows from their numbers."""
    numbers = [int(n) for n in numbers]
    lists = ["|".join([f"k{n}:{n}"] * (70 if n == 4 else n % 3)) for n in numbers]
    return pa.table({"n": numbers, "list": lists, "x": numbers, "y": [n % 2 for n in numbers]})


def rows(numbers):
    return SPEC.encode(table(numbers), TARGETS, texts=["list"])


def epochs(data, **options):
    return Epochs(Source(data), SPEC, TARGETS, ["list"], **options)


def numbered(batches):
    return [n for batch in batches for n in batch.keys[: len(batch)].tolist()]


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("longtail-")]


def test_taking_slicing_and_joining_rows_equals_encoding_those_rows(assert_same):
    assert_same(rows(range(20)).take(np.array([17, 3, 3, 4])), rows([17, 3, 3, 4]))
    assert_same(rows(range(20))[3:11], rows(range(3, 11)))
    assert_same(rows(range(20))[-2:], rows([18, 19]))
    assert_same(Batch.concatenate([rows([5]), rows([0, 3]), rows([7, 8])]), rows([5, 0, 3, 7, 8]))


def test_positions_put_each_key_in_a_bag_of_its_own():
    batch = FeatureSpec(features={"x": IdList()}).encode({"x": [[1], [], [2, 3, 4]]})
    keys, offsets, _, lengths = batch.positions(0, 2)
    assert (keys.tolist(), lengths.tolist()) == ([1, 3, 4], [1, 0, 2])
    assert np.diff(offsets).tolist() == [1, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("bits", [7, 8, 15, 16, 31, 32, 63])
def test_packing_keeps_keys_of_every_width(assert_same, bits):
    ids = [2**bits - 1, None, -(2**bits), 0]
    batch = FeatureSpec(features={"x": Id(), "all": IdList()}).encode({"x": ids, "all": [ids * 30]})
    packed, order = pack(batch), np.array([2, 1, 0, 3])
    assert_same(unpack(packed.data, packed.starts[order], packed.shape), batch.take(order))


def test_unpacking_other_bytes_stays_within_them():
    packed, rng = pack(rows(range(9))), np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        data = packed.data.copy()
        data[rng.integers(len(data), size=9)] = rng.integers(256, size=9)
        try:
            unpack(data, packed.starts[:-1], packed.shape)
        except ValueError:
            refused += 1
    assert refused


@pytest.mark.parametrize("total", [2, 17, 33, 1001])
@pytest.mark.parametrize("shuffle_rows", [3, 100, 10_000])
@pytest.mark.parametrize("cache", [False, True])
def test_an_epoch_gives_each_row_once_and_whole(assert_same, total, shuffle_rows, cache):
    source = epochs(table(range(total)), shuffle_rows=shuffle_rows, cache=cache)
    batches = list(source.batches(16, [0]))
    assert sorted(numbered(batches)) == list(range(total))
    assert all(min(total, 8) <= len(batch) <= 16 for batch in batches)
    assert_same(Batch.concatenate(batches), rows(numbered(batches)))


@pytest.mark.parametrize("cache", [False, True])
def test_the_order_depends_on_the_seed_and_not_on_chunks_or_threads(cache):
    def order(seed, chunk, prefetch=8, shuffle_rows=600):
        data = pa.Table.from_batches(table(range(2000)).to_batches(chunk))
        source = epochs(data, shuffle_rows=shuffle_rows, cache=cache, prefetch=prefetch)
        return numbered(source.batches(64, seed))

    assert order([1, 1], 2000) == order([1, 1], 77, prefetch=0) != order([1, 2], 2000)
    assert order([1, 1], 77, shuffle_rows=0) == list(range(2000))


@pytest.mark.parametrize("cache", [False, True])
def test_skipping_batches_leaves_the_rest_as_they_were(cache):
    source = epochs(table(range(201)), shuffle_rows=50, cache=cache)
    whole = [numbered([batch]) for batch in source.batches(8, [0])]
    for skip in (1, 7, 24, 25, 26, 27):
        assert [numbered([batch]) for batch in source.batches(8, [0], skip)] == whole[skip:]


def test_a_file_sorted_by_label_is_mixed_though_it_is_far_larger_than_the_buffer():
    data = pa.table({"n": np.arange(200_000), "y": np.arange(200_000) < 50_000})
    spec = FeatureSpec(features={"n": Id()})
    source = Epochs(Source(data), spec, Targets(labels=("y",)), shuffle_rows=4096, cache=True)
    rates = [batch.labels.mean() for batch in source.batches(1000, [0])]
    assert np.abs(np.array(rates) - 0.25).max() < 0.06  # Four deviations of a perfect shuffle.


def test_shuffling_holds_no_more_than_its_buffer():
    held = []

    def source():
        for batch in rows(range(3000)).split(10):
            held.append(len(batch))
            assert sum(held) <= 200 + 2 * 16
            yield batch

    for batch in drawn(consecutive_windows(map(pack, source()), 200), 16, [0]):
        held.append(-len(batch))
    assert sum(held) == 0


@pytest.mark.parametrize("cache", [False, True])
def test_held_out_rows_are_exactly_those_not_trained_on(cache):
    source = epochs(table(range(2000)), shuffle_rows=300, cache=cache, holdout_rule=Holdout(0.1))
    rest, held = numbered(source.batches(64, [0])), numbered(source.survey().held.sample(0))
    assert sorted(held + rest) == list(range(2000))
    assert 150 < len(held) < 250


def test_text_is_parsed_once_for_any_number_of_epochs(write):
    source = epochs(path := write("n,list,x,y\n1,a,2,1\n2,b,3,0\n"), shuffle_rows=9, cache=True)
    source.prepare()
    path.unlink()
    assert [sorted(numbered(source.batches(2, [epoch]))) for epoch in (1, 2)] == [[1, 2]] * 2


def test_a_cache_that_cannot_be_written_says_how_to_do_without(monkeypatch, tmp_path):
    monkeypatch.setattr("longtail.data.shuffle.cache_folder", lambda: str(tmp_path / "absent"))
    with pytest.raises(StorageError, match=r"TMPDIR.*data\.cache"):
        epochs(table([1]), cache=True).prepare()


BAD_LOG = "n,list,x,y\n" + "1,a,2,1\n" * 40 + "2,a,oops,1\n3,a\n4,a:b,1,maybe\n" + "5,a,2,0\n" * 40


@pytest.mark.parametrize("cache", [False, True])
def test_the_first_bad_row_is_raised_in_the_caller_and_the_threads_end(write, small_blocks, cache):
    with pytest.raises(InvalidValueError, match="line 42, column 'x': 'oops' is not a number"):
        list(epochs(write(BAD_LOG), shuffle_rows=9, cache=cache).batches(4, [0]))
    assert not reader_threads()


@pytest.mark.parametrize("cache", [False, True])
def test_skipped_rows_are_counted_and_reported_once(write, small_blocks, cache):
    source = Epochs(Source(write(BAD_LOG), skip_bad_rows=True), SPEC, TARGETS, cache=cache)
    report = r"(?s)skipped 3 of the 83 rows.*line 42, column 'x'.*line 43: expected.*line 44"
    with pytest.warns(LongtailWarning, match=report):
        first = numbered(source.batches(8, [0]))
    assert first == numbered(source.batches(8, [1])) == [1] * 40 + [5] * 40


def test_kept_columns_stay_beside_their_rows_when_others_are_skipped(write):
    source = Source(write("n,x\n1,5\n2,oops\n3,6\n"), skip_bad_rows=True)
    with pytest.warns(LongtailWarning, match="skipped 1 of the 3 rows"):
        [(kept, batch)] = with_columns(source, SPEC, ["n"], only=["n", "x"])
    assert (kept["n"].to_pylist(), numbered([batch])) == (["1", "3"], [1, 3])


def test_skipping_every_row_is_an_error(write):
    with pytest.raises(InvalidValueError, match=r"every row is bad.*line 2"):
        list(encoded(Source(write("n,list,x\n1,a,oops\n"), skip_bad_rows=True), SPEC))


def test_reading_ahead_is_bounded():
    drawn = []
    items = ahead((drawn.append(n) or n for n in itertools.count()), 3)
    assert next(items) == 0
    while len(drawn) < 4:
        time.sleep(0.001)
    items.close()
    assert drawn == [0, 1, 2, 3]


def test_parallel_jobs_keep_their_order():
    jobs = (lambda n=n: time.sleep(0.01 * (n % 2 == 0)) or n for n in range(9))
    assert list(in_parallel(jobs)) == list(range(9))


@pytest.mark.parametrize("cache", [False, True])
def test_an_epoch_that_is_closed_or_dropped_stops_its_threads(write, small_blocks, cache):
    source = epochs(write("n,list,x,y\n" + "1,a,2,1\n" * 2000), shuffle_rows=20, cache=cache)
    closed, dropped = source.batches(4, [0]), source.batches(4, [0])
    next(closed), next(dropped)
    assert reader_threads()
    closed.close()
    del dropped
    gc.collect()
    assert not reader_threads()


def test_python_exits_cleanly_in_the_middle_of_an_epoch(write):
    path = write("n\n" + "1\n" * 3_000_000)
    script = f"""
from longtail.data.epochs import *
from longtail.data.features import Id
spec = FeatureSpec(features={{"n": Id()}})
batches = Epochs(Source({str(path)!r}), spec, Targets(), shuffle_rows=999).batches(9, [0])
next(batches)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
