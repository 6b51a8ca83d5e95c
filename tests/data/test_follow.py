"""A folder that grows gives each whole row once, wherever its writer or its reader stops."""

import gzip
import io
import json
import os
import random
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.chunk import BadRowError
from longtail.data.features import FeatureSpec, Id, Targets
from longtail.data.formats.options import Reading
from longtail.data.streams import folder as follow
from longtail.data.streams import growing
from longtail.data.streams.folder import FolderFeed
from longtail.data.streams.stream import Stream
from longtail.errors import InvalidValueError, LongtailWarning


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0)
    monkeypatch.setattr(follow, "_SCANNING_SHARE", 1e9)


def csv(ids):
    return b"click,id,note\n" + b"".join(b'1,%d,"two\nlines, ""quoted"""\n' % n for n in ids)


def jsonl(ids):
    return b"".join(b'{"click": 1, "id": %d}\n' % n for n in ids)


def parquet(ids):
    pq.write_table(pa.table({"id": ids, "click": [1] * len(ids)}), file := io.BytesIO(), 7)
    return file.getvalue()


FORMATS = {
    "csv": csv,
    "jsonl": jsonl,
    "parquet": parquet,
    "csv.gz": lambda ids: gzip.compress(csv(ids)),
}


def stream_of(folder, state=None, size=5, skip=False, latest=False):
    feed, spec = FolderFeed(str(folder), Reading()), FeatureSpec(features={"id": Id()})
    if latest:
        feed.skip_to_the_end()
    stream = Stream(
        feed, spec, Targets(labels=["click"]), batch_size=size, wait=0, skip_bad_rows=skip
    )
    if state:
        stream.load_state_dict(json.loads(json.dumps(state)))
    return stream


def batches(stream):
    found = []
    while (batch := stream.next_batch()) is not None or not stream.idle_for(0):
        found += [batch.keys.tolist()] if batch else []
    return found


def drain(stream):
    return [key for batch in batches(stream) for key in batch]


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


@pytest.mark.parametrize("seed", range(4))
def test_files_written_a_few_bytes_at_a_time_give_each_row_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(growing, "BLOCK_BYTES", 300)
    rng, ids = random.Random(seed), iter(range(10_000, 10_160))
    unwritten = {
        tmp_path / f"log.{suffix}": io.BytesIO(write([next(ids) for _ in range(40)]))
        for suffix, write in FORMATS.items()
    }
    stream, seen = stream_of(tmp_path), []
    while unwritten:
        path = rng.choice(list(unwritten))
        append(path, data := unwritten[path].read(rng.choice([1, 5, 40, 400])))
        if not data:
            del unwritten[path]
        if batch := stream.next_batch():
            seen += batch.keys.tolist()
        if rng.random() < 0.3:
            stream = stream_of(tmp_path, stream.state_dict())
    assert sorted(seen + drain(stream)) == list(range(10_000, 10_160))


def test_rows_that_are_there_make_full_batches_in_name_order_across_a_restart(tmp_path):
    for day in (10, 2, 1):
        (tmp_path / f"day_{day}.csv").write_bytes(csv([day * 10 + n for n in range(4)]))
    stream = stream_of(tmp_path)
    assert stream.next_batch().keys.tolist() == [10, 11, 12, 13, 20]
    assert batches(stream_of(tmp_path, stream.state_dict())) == [[21, 22, 23, 100, 101], [102, 103]]


@pytest.mark.parametrize("restart", [False, True])
def test_rotation_replacement_and_renames_neither_lose_nor_repeat(tmp_path, restart):
    log, stream = tmp_path / "app.log", stream_of(tmp_path)

    def news():
        nonlocal stream
        stream = stream_of(tmp_path, stream.state_dict()) if restart else stream
        return sorted(drain(stream))

    log.write_bytes(jsonl([1, 2]))
    (tmp_path / "next.csv.tmp").write_bytes(csv([7]))
    assert news() == [1, 2]
    append(log, jsonl([3]))
    log.rename(tmp_path / "app.log.1")
    log.write_bytes(jsonl([4, 5]))
    assert news() == [3, 4, 5]
    log.write_bytes(jsonl([6]))  # Emptied in place, and written again.
    (tmp_path / "next.csv.tmp").rename(tmp_path / "next.csv")
    assert news() == [6, 7]
    os.utime(log, (1, 1))
    (tmp_path / "app.log.1").unlink()
    assert news() == []
    assert len(json.loads(stream.state_dict()["position"])) == 2


def test_a_file_that_is_rotated_while_it_is_read_is_finished_under_its_new_name(tmp_path):
    (log := tmp_path / "app.log").write_bytes(jsonl(range(12)))
    stream = stream_of(tmp_path)
    first = stream.next_batch().keys.tolist()
    log.rename(tmp_path / "app.log.1")
    log.write_bytes(jsonl([12]))
    assert sorted(first + drain(stream)) == list(range(13))


def test_starting_at_the_latest_rows_passes_over_the_old_ones(tmp_path):
    for suffix, write in FORMATS.items():
        (tmp_path / f"old.{suffix}").write_bytes(write([1, 2, 3]))
    append(tmp_path / "old.jsonl", b'{"click": 1, "id": 4')
    stream = stream_of(tmp_path, stream_of(tmp_path, latest=True).state_dict())
    assert drain(stream) == []
    append(tmp_path / "old.jsonl", b"4}\n")
    append(tmp_path / "old.csv", b"1,55,\n")
    os.utime(tmp_path / "old.parquet", (1, 1))
    (tmp_path / "young.parquet").write_bytes(parquet([66]))
    assert drain(stream) == [55, 44, 66]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (csv(range(4)) + b"1,12", "line 10 has no end yet"),
        (parquet([1])[:-9], "cannot be read yet"),
    ],
    ids=["line", "parquet"],
)
def test_a_file_that_stays_unfinished_is_warned_of_once(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(follow, "STALL_SECONDS", 0)
    (tmp_path / "log").write_bytes(data)
    stream = stream_of(tmp_path)

    def grow_and_drain():
        append(tmp_path / "log", b"3")
        return drain(stream)

    with pytest.warns(LongtailWarning, match=message) as caught:
        assert max([0, *grow_and_drain(), *grow_and_drain(), *grow_and_drain()]) < 4
    assert len(caught) == 1


@pytest.mark.parametrize(("row", "message"), [(b"maybe,3,\n", "'maybe'"), (b"1,3\n", "3 fields")])
def test_a_bad_row_stops_at_its_line_or_is_counted(tmp_path, row, message):
    (log := tmp_path / "log.csv").write_bytes(csv([1, 2]))
    stream = stream_of(tmp_path)
    assert drain(stream) == [1, 2]
    state = stream.state_dict()
    append(log, row + b"1,4,\n")
    with pytest.raises(BadRowError, match=rf"log\.csv, line 6.*{message}.*--skip-bad-rows"):
        drain(stream)
    stream = stream_of(tmp_path, state, skip=True)
    with pytest.warns(LongtailWarning, match="skipping .* line 6"):
        assert drain(stream) == [4]
    assert stream_of(tmp_path, stream.state_dict()).skipped == 1


def test_a_missing_key_is_a_missing_value_and_a_missing_column_an_error(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"click": 0}\n')
    stream = stream_of(tmp_path)
    assert batches(stream) == [[]]
    (tmp_path / "b.csv").write_bytes(b"click,other\n1,2\n")
    with pytest.raises(InvalidValueError, match=r"b\.csv has no column 'id'"):
        drain(stream)


def test_what_cannot_be_followed_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("click,id\n1,2\n", "utf-16")
    with pytest.raises(InvalidValueError, match="is not a folder"):
        stream_of(tmp_path / "log.csv")
    with pytest.raises(InvalidValueError, match="is not UTF-8"):
        drain(stream_of(tmp_path))


def test_a_folder_may_be_at_a_url():
    url, system = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    stream = stream_of(url)
    assert drain(stream) == []
    for day, write in enumerate(FORMATS.values()):
        system.pipe_file(f"{url}/day={day}/part", write([day]))
        assert drain(stream := stream_of(url, stream.state_dict())) == [day]


def test_a_young_file_tells_its_decimal_mark_as_it_grows(tmp_path):
    append(tmp_path / "log.csv", b"click;x\n" + b"1;2\n" * 5)
    feed = FolderFeed(str(tmp_path), Reading())
    assert (feed.take(9, None).decimal, feed.take(9, None)) == (None, None)
    append(tmp_path / "log.csv", b"1;2,5\n1;1.234\n")
    assert feed.take(9, None).decimal == ","
