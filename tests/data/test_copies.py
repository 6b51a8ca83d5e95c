"""In a followed folder, rows that were read are not read again under another name or format."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.test_follow import FORMATS, _quick, append, csv, drain, jsonl, stream_of  # noqa: F401

from longtail.data.features import FeatureSpec, Id, IdList, Number, Targets, Timestamp
from longtail.data.formats import places
from longtail.data.formats.options import Reading
from longtail.data.streams import digests, growing
from longtail.data.streams.folder import FolderFeed
from longtail.data.streams.stream import Stream
from longtail.errors import LongtailWarning

COPIES = {
    "gzip": lambda ids: gzip.compress(csv(ids)),
    "bz2": lambda ids: bz2.compress(csv(ids)),
    "xz": lambda ids: lzma.compress(csv(ids)),
    "zstd": lambda ids: pa.compress(csv(ids), "zstd", asbytes=True),
    **{name: FORMATS[name] for name in ("csv", "jsonl", "parquet")},
}


def span(*bounds):
    return list(range(*bounds))


@pytest.fixture(params=["running", "restarted"])
def news(request, tmp_path):
    """The ids that have come since the last call, or only one batch of them."""
    stream = stream_of(tmp_path, size=50)

    def news(*, one_batch=False):
        nonlocal stream
        if request.param == "restarted":
            stream = stream_of(tmp_path, stream.state_dict(), size=50)
        while one_batch:
            if batch := stream.next_batch():
                return batch.keys.tolist()
        return drain(stream)

    return news


def compress(path, suffix=".gz"):
    path.with_name(path.name + suffix).write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("kept", [True, False])
def test_a_copy_is_not_read_whatever_its_name_and_format(tmp_path, news, kind, kept):
    (tmp_path / "a.csv").write_bytes(csv(range(200)))
    assert news() == span(200)
    if not kept:
        (tmp_path / "a.csv").unlink()
        (tmp_path / "b.csv").write_bytes(csv([999]))
        assert news() == [999]
    (tmp_path / "0-other").write_bytes(COPIES[kind](span(200)))
    assert news() == []


def test_copies_that_are_there_at_the_start_are_read_once(tmp_path, news):
    for rows, (kind, write) in enumerate(COPIES.items(), 100):
        (tmp_path / kind).write_bytes(write(span(rows)))
    assert news() == span(rows)


def test_the_rest_of_a_file_that_is_compressed_while_half_read_is_read(tmp_path, news, monkeypatch):
    monkeypatch.setattr(growing, "BLOCK_BYTES", 999)
    (tmp_path / "a.csv").write_bytes(csv(range(200)))
    assert news(one_batch=True) == span(50)
    compress(tmp_path / "a.csv")
    assert news(one_batch=True) == span(50, 100)
    assert news() == span(100, 200)


def test_a_file_that_goes_half_read_with_no_copy_is_warned_of(tmp_path, news):
    (tmp_path / "a.csv").write_bytes(csv(range(200)))
    news(one_batch=True)
    (tmp_path / "b.csv").write_bytes(csv([999]))
    (tmp_path / "a.csv").unlink()
    with pytest.warns(LongtailWarning, match=r"a\.csv was removed before"):
        assert news() == [999]


@pytest.mark.parametrize("kind", ["gzip", "csv", "parquet"])
def test_a_copy_that_is_still_being_written_is_not_read(tmp_path, news, kind):
    ids = random.Random(0).sample(range(10**9), 3000)
    (tmp_path / "a.csv").write_bytes(csv(ids))
    assert news() == ids
    data = COPIES[kind]([*ids, 7])
    for start in range(0, len(data), 4096):
        append(tmp_path / "copy", data[start : start + 4096])
        assert news() == [7] * (start + 4096 >= len(data))


def test_copytruncate_neither_loses_nor_repeats(tmp_path, news, monkeypatch):
    monkeypatch.setattr(growing, "BLOCK_BYTES", 999)
    (log := tmp_path / "app.log").write_bytes(jsonl(range(200)))
    first = news(one_batch=True)
    shutil.copy(log, tmp_path / "app.log.1")
    log.write_bytes(jsonl(range(200, 500)))
    assert sorted(first + news()) == span(500)
    compress(tmp_path / "app.log.1")
    copied = log.read_bytes()
    append(log, jsonl([500]))  # Between the copy and the truncation.
    assert news() == [500]
    (tmp_path / "app.log.2").write_bytes(copied)
    log.write_bytes(b"")
    assert news() == []


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_writes_rotations_and_restarts_gives_each_row_once(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(growing, "BLOCK_BYTES", 700)
    rng, log, written, seen = random.Random(seed), tmp_path / "app.log", 0, []
    stream = stream_of(tmp_path, size=40)
    for turn in range(60):
        append(log, jsonl(range(written, written := written + rng.choice([1, 3, 30, 90]))))
        rotated, action = tmp_path / f"app.log.{turn}", rng.randrange(8)
        if action == 0:
            log.rename(rotated)
        elif action == 1:
            shutil.copy(log, rotated)
            log.write_bytes(b"")
        elif action == 2:
            compress(log, f".{turn}.gz")
        elif action == 3 and (old := sorted(tmp_path.glob("app.log.*[0-9]"))):
            compress(rng.choice(old))
        for _ in range(rng.randrange(4)):
            seen += batch.keys.tolist() if (batch := stream.next_batch()) else []
        if rng.random() < 0.2:
            stream = stream_of(tmp_path, stream.state_dict(), size=40)
    assert sorted(seen + drain(stream)) == span(written)


@pytest.mark.parametrize(
    "other",
    [[*range(500), 7, *range(501, 1000)], [*range(999), 7], [*range(900), 7], [*range(1, 999), 7]],
    ids=["middle", "end", "shorter", "overlap"],
)
def test_a_file_that_differs_in_any_row_is_read_whole(tmp_path, news, other):
    (tmp_path / "a.csv").write_bytes(csv(range(1000)))
    news()
    (tmp_path / "a.csv.1").write_bytes(csv(other))
    assert news() == other


@pytest.mark.parametrize("kind", ["gzip", "csv", "parquet"])
def test_exports_of_a_sliding_window_give_each_row_once(tmp_path, news, kind):
    for day in range(5):
        (tmp_path / f"day-{day}").write_bytes(COPIES[kind](span(100 * day, 100 * day + 700)))
        assert news() == span(100 * day + 600 * bool(day), 100 * day + 700)


def test_a_window_may_replace_the_last_one_and_be_written_in_parts(tmp_path):
    stream, path = stream_of(tmp_path, size=50), tmp_path / "latest.csv"
    path.write_bytes(csv(range(700)))
    assert drain(stream) == span(700)
    for end, new in ((300, []), (500, []), (900, span(700, 900))):
        path.write_bytes(csv(range(100, end)))
        assert drain(stream) == new


@pytest.mark.parametrize("start", [0, 100])
def test_malformed_lines_after_the_rows_that_repeat_are_counted(tmp_path, start):
    (tmp_path / "a.csv").write_bytes(csv(range(700)))
    assert drain(stream := stream_of(tmp_path, size=50, skip=True)) == span(700)
    (tmp_path / "b.csv").write_bytes(csv(range(start, 800)) + b"1,2,3,4\n" * 3)
    with pytest.warns(LongtailWarning, match="skipping"):
        assert drain(stream) == span(700, 800)
    assert stream.skipped == 3


def test_rows_that_come_round_again_and_again_are_no_overlap(tmp_path, news):
    for name, start in (("a.csv", 0), ("b.csv", 30)):
        (tmp_path / name).write_bytes(csv(ids := [(start + n) % 100 for n in range(500)]))
        assert news() == ids


@pytest.mark.parametrize("ids", [[7], span(20), [7] * 500])
def test_a_few_rows_are_a_copy_only_under_a_name_that_says_so(tmp_path, news, ids):
    for name in ("part-1.csv", "part-10.csv", "part-1-2.csv"):
        (tmp_path / name).write_bytes(csv(ids))
        assert news() == ids
    compress(tmp_path / "part-1.csv")
    (tmp_path / "part-10.jsonl").write_bytes(jsonl(ids))
    assert news() == []
    (tmp_path / "part-2.csv").write_bytes(csv(ids))
    assert news() == ids


@pytest.mark.parametrize("rows", [2, 200])
def test_a_rename_is_known_on_a_store_without_inodes(rows):
    url, system = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    system.pipe_file(f"{url}/new/a.csv", csv(range(rows)))
    assert drain(stream := stream_of(url)) == span(rows)
    system.mv(f"{url}/new/a.csv", f"{url}/done/b.csv")
    assert drain(stream_of(url, stream.state_dict())) == drain(stream) == []


def test_a_conversion_is_known_whatever_the_kinds_of_its_columns(tmp_path):
    kinds = {"id": Id(), "tags": IdList(), "at": Timestamp()}
    spec = FeatureSpec(features=kinds | {"x": Number(mean=0, std=1, boundaries=(1,))})
    rows = (f"1,{n},a|b{n},2024-01-01 {n % 24:02}:00:00,{n}.10\n" for n in range(99))
    (tmp_path / "a.csv").write_text("click,id,tags,at,x\n" + "".join(rows))
    table = {
        "x": [n + 0.1 for n in range(99)],
        "at": pa.array([1_704_067_200 + n % 24 * 3600 for n in range(99)], pa.timestamp("s")),
        "tags": [["a", f"b{n}"] for n in range(99)],
        "id": span(99),
        "click": [True] * 99,
    }
    pq.write_table(pa.table(table), tmp_path / "b.parquet")
    feed, targets = (
        FolderFeed(str(tmp_path), Reading(), (said := []).append),
        Targets(labels=["click"]),
    )
    stream = Stream(feed, spec, targets, batch_size=500, wait=0, skip_bad_rows=False)
    assert len(stream.next_batch()) == 99
    assert said == [
        f"{tmp_path}/b.parquet repeats rows of {tmp_path}/a.csv, which are not read again"
    ]


def test_rows_that_a_late_start_passed_over_do_not_come_back(tmp_path):
    for start, (suffix, write) in enumerate(FORMATS.items()):
        (tmp_path / f"{start}.{suffix}").write_bytes(write(span(start, 100)))
    (tmp_path / "older.csv").write_bytes(b"other,columns\n1,2\n")
    stream = stream_of(tmp_path, latest=True)
    append(tmp_path / "1.jsonl", jsonl([100]))
    assert drain(stream) == [100]
    compress(tmp_path / "0.csv")
    compress(tmp_path / "1.jsonl")
    shutil.copy(tmp_path / "2.parquet", tmp_path / "copy")
    append(tmp_path / "3.csv.gz", gzip.compress(b"1,101,\n"))
    assert drain(stream_of(tmp_path, stream.state_dict())) == [101]


def test_a_position_of_the_first_format_resumes_and_then_knows_copies(tmp_path):
    (tmp_path / "a.csv").write_bytes(csv(range(100)))
    (tmp_path / "b.jsonl").write_bytes(jsonl(range(100, 200)))
    marks = {
        "a.csv": [True, False, "40af7d58f4707c83", 2904, 2904, 202, 0, 0, 0],
        "b.jsonl": [False, False, "9ec28c7f9715711f", 2400, 0, 1, 2400, 30, 0],
    }
    position = {
        str(path): [places.status_of(str(path)), *marks[path.name]] for path in tmp_path.iterdir()
    }
    stream = stream_of(
        tmp_path, {"format_version": 1, "position": json.dumps(position), "skipped": 0}
    )
    assert drain(stream) == span(130, 200)
    for name in marks:
        compress(tmp_path / name)
    assert drain(stream) == []


def test_the_state_is_bounded_but_holds_all_files_that_are_compressed_at_once(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(digests, "MOST_GONE", 3)
    stream = stream_of(tmp_path, size=500)
    for n in range(10):
        (tmp_path / f"{n}.csv").write_bytes(csv(range(n, 50)))
    drain(stream)
    for n in range(10):
        compress(tmp_path / f"{n}.csv")
    assert drain(stream) == []
    for n in range(1, 10):
        (tmp_path / f"{n}.csv.gz").unlink()
    assert drain(stream) == []
    assert len(json.loads(stream.state_dict()["gone"])) == 3


def test_the_hashes_in_checkpoints_never_change(tmp_path):
    (tmp_path / "a.csv").write_bytes(csv(range(5)))
    drain(stream := stream_of(tmp_path))
    [mark] = json.loads(stream.state_dict()["position"]).values()
    assert mark[-1][2:5] == [5, 8458906597567540670, "0c4dfa11b711522cadbe"]
