import threading

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import longtail as lt
from longtail.data.source import Source
from longtail.distributed import WorkQueue
from longtail.errors import CheckpointError, InvalidTypeError, InvalidValueError, StateError


def numbered(first, end):
    return pa.table({"row": range(first, end), "click": [n % 2 for n in range(first, end)]})


@pytest.fixture
def folder(tmp_path):
    """Rows 0 to 999: two files of four row groups, and two of text."""
    (data := tmp_path / "data").mkdir()
    for n in range(2):
        pq.write_table(numbered(400 * n, 400 * n + 400), data / f"a{n}.parquet", row_group_size=100)
        pyarrow.csv.write_csv(numbered(800 + 100 * n, 900 + 100 * n), data / f"b{n}.csv")
    return data


def rows_of(item, column="row"):
    chunks = Source(item.data).chunks([column])
    return [int(cell) for chunk in chunks for cell in chunk.cells[column].to_pylist()]


def drained(queue, worker="only"):
    items = []
    while item := queue.take(worker):
        items.append(item)
        queue.done(worker)
    return items


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(folder):
    queue = WorkQueue(folder, epochs=3, seed=1)
    assert len(queue) == 30
    items = drained(queue)
    epochs = [[r for item in items if item.epoch == n for r in rows_of(item)] for n in (1, 2, 3)]
    assert [sorted(rows) for rows in epochs] == [list(range(1000))] * 3
    assert len({tuple(rows) for rows in epochs}) == 3
    assert [item.epoch for item in items] == sorted(item.epoch for item in items)
    assert items == drained(WorkQueue(folder, epochs=3, seed=1))
    assert items != drained(WorkQueue(folder, epochs=3, seed=2))
    assert len(queue) == 0


@pytest.mark.parametrize(
    ("min_rows", "sizes"), [(1, [100] * 10), (300, [300, 300, 400]), (5000, [1000])]
)
def test_small_pieces_are_joined(folder, min_rows, sizes):
    items = drained(WorkQueue(folder, shuffle=False, min_rows=min_rows))
    assert [len(rows_of(item)) for item in items] == sizes
    assert [row for item in items for row in rows_of(item)] == list(range(1000))


def test_slices_multiply_the_items(folder):
    items = drained(WorkQueue(folder / "b0.csv", slices=3))
    assert sorted(item.slice for item in items) == [(0, 3), (1, 3), (2, 3)]


def test_an_item_feeds_the_reader(folder):
    item = WorkQueue(folder, shuffle=False).take(0)
    batches = lt.Batches(item.data, label="click", batch_size=50)
    assert [len(example.labels) for example in batches] == [50, 50]


def test_a_row_group_keeps_its_partition_and_its_row_numbers(tmp_path):
    (tmp_path / "day=7").mkdir()
    pq.write_table(numbered(0, 20), tmp_path / "day=7" / "a.parquet", row_group_size=10)
    _, second = drained(WorkQueue(tmp_path, shuffle=False))
    assert rows_of(second, "day") == [7] * 10
    assert next(Source(second.data).chunks(["row"])).locate(0).endswith("a.parquet, row 11")


def test_a_fast_worker_takes_what_a_slow_one_does_not_get_to(folder):
    queue = WorkQueue(folder)
    slow = queue.take("slow")
    assert len(drained(queue, "fast")) == 9
    assert (len(queue), queue.take("slow")) == (1, slow)


def test_a_dead_workers_item_goes_back_first_with_its_progress(folder):
    queue = WorkQueue(folder)
    lost = queue.take("dead")
    queue.advance("dead", 3)
    queue.release("dead")
    items = drained(queue)
    assert (items[0].number, items[0].progress) == (lost.number, 3)
    assert sorted(item.number for item in items) == list(range(10))
    with pytest.raises(StateError, match="'dead' holds no item"):
        queue.done("dead")


def test_threads_share_the_items_without_gap_or_repeat(folder):
    queue, taken = WorkQueue(folder, epochs=200), []
    threads = [
        threading.Thread(target=lambda n=n: taken.extend(drained(queue, n))) for n in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len({(item.epoch, item.number) for item in taken}) == len(taken) == 2000


def test_a_checkpoint_keeps_the_rest_and_the_items_in_hand(folder, tmp_path):
    model, queue = torch.nn.Linear(1, 1), WorkQueue(folder, epochs=2, slices=2)
    queue.take("a"), queue.take("b"), queue.take("c")
    queue.done("b"), queue.advance("c", 5)
    lt.save(tmp_path / "saved", model, [queue])
    lt.load(tmp_path / "saved", model, [loaded := WorkQueue(folder, epochs=2)])
    queue.release("a"), queue.release("c")
    items = drained(loaded)
    assert items == drained(queue)
    assert (len(items), items[1].progress) == (39, 5)
    with pytest.raises(CheckpointError, match="saved with other files"):
        lt.load(tmp_path / "saved", model, [WorkQueue(folder / "a0.parquet", epochs=2)])


def test_bad_arguments_are_refused(folder):
    with pytest.raises(InvalidTypeError, match="hands out files, not a Table"):
        WorkQueue(numbered(0, 5))
    with pytest.raises(InvalidValueError, match="epochs"):
        WorkQueue(folder, epochs=0)
    with pytest.raises(InvalidValueError, match="does not exist"):
        WorkQueue(folder / "absent")
