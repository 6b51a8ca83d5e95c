"""Data in an object store is read whole and once, whatever the store does meanwhile."""

import gzip
import io
import itertools
import os
import zipfile

import pyarrow as pa
import pytest
from data.test_follow import csv, drain, parquet, stream_of
from plain.vault import Vault  # noqa: F401

from longtail import files, outages
from longtail.data.source import Source
from longtail.data.streams import folder
from longtail.errors import InvalidValueError, LongtailWarning, StorageError
from longtail.urls import with_path

IDS = list(range(40))


def zipped(ids):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", csv(ids))
    return file.getvalue()


def arrow(ids):
    table = pa.table({"id": ids, "click": [1] * len(ids)})
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return file.getvalue()


FORMATS = {
    "parquet": parquet,
    "arrow": arrow,
    "gzip": lambda ids: gzip.compress(csv(ids)),
    "zip": zipped,
}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(folder, "POLL_SECONDS", 0)
    monkeypatch.setattr(folder, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(folder, "_SCANNING_SHARE", 1e9)
    monkeypatch.setattr(outages, "_TICK_SECONDS", 0.001)


def ids_in(place):
    return [int(n) for chunk in Source(place).chunks(["id"]) for n in chunk.cells["id"].to_pylist()]


def fetches(line):
    return line.startswith("GET") and "list-type" not in line


def every(nth, when=lambda line: True):
    counter = itertools.count(1)
    return lambda line: when(line) and next(counter) % nth == 0


def test_new_and_longer_files_in_subfolders_are_followed(store, bucket):
    store.client.pipe(f"{bucket}/logs/day=1/a.csv", csv(range(10)))
    stream = stream_of(f"{bucket}/logs", size=100)
    assert drain(stream) == list(range(10))
    store.client.pipe(f"{bucket}/logs/day=1/a.csv", csv(range(20)))
    store.client.pipe(f"{bucket}/logs/day=1/b.csv", csv(range(20, 320)))
    assert drain(stream) == list(range(10, 320))
    store.requests.clear()
    assert stream.next_batch() is None
    assert ["list-type" in line for line in store.requests] == [True]


def test_a_place_that_was_stored_without_its_chain_is_kept(store, bucket):
    store.client.pipe(f"{bucket}/a.csv", csv([1]))
    assert drain(stream := stream_of(bucket)) == [1]
    assert drain(stream_of(f"simplecache::{bucket}", stream.state_dict())) == []


def test_following_a_file_fetches_little_more_than_its_bytes(store, bucket):
    data = b"click,id,note\n" + b"".join(b"1,%d,%s\n" % (n, b"x" * 1000) for n in range(21_000))
    store.client.pipe(f"{bucket}/logs/a.csv", data)
    store.bytes_sent = 0
    assert drain(stream_of(f"{bucket}/logs", size=4096)) == list(range(21_000))
    assert store.bytes_sent < 1.2 * len(data)


def test_a_long_read_takes_few_requests_and_seeks_anywhere(store, bucket):
    store.client.pipe(url := f"{bucket}/a", data := os.urandom(1 << 20))
    store.requests.clear()
    with files.opened(url) as file:
        assert b"".join(file) == data
        assert len(store.requests) < 25
        for start, size in [(5, 10), (15, 0), (9, 5000), (len(data) - 3, 9), (len(data) + 1, 1)]:
            assert (file.seek(start), file.read(size)) == (start, data[start : start + size])


@pytest.mark.parametrize(
    ("format", "fault"), [("parquet", 403), ("arrow", 503), ("gzip", "half"), ("zip", "reset")]
)
def test_failed_requests_are_made_again(store, bucket, format, fault):
    store.client.pipe(f"{bucket}/logs/day=1/a", FORMATS[format](IDS))
    assert ids_in(f"{bucket}/logs") == IDS
    with store.failing(fault, every(4, fetches if fault == "half" else bool)):
        assert ids_in(f"{bucket}/logs/*/*") == drain(stream_of(f"{bucket}/logs")) == IDS
    assert store.faults > 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_refused_request_is_never_taken_for_damage(store, bucket, monkeypatch, format):
    monkeypatch.setattr(outages, "REFUSAL_SECONDS", 0)
    store.client.pipe(url := f"{bucket}/a", FORMATS[format](IDS))
    store.requests.clear()
    assert ids_in(url) == IDS
    total = sum(map(fetches, store.requests))
    for nth in {2, 3, total - 1, total}:
        with (
            store.failing(403, every(nth, fetches), times=1),
            pytest.raises(StorageError, match="PermissionError"),
        ):
            ids_in(url)


def test_a_followed_file_that_is_refused_for_long_is_read_in_the_end(store, bucket, monkeypatch):
    monkeypatch.setattr(outages, "REFUSAL_SECONDS", 0.05)
    monkeypatch.setattr(folder, "STALL_SECONDS", 0)
    store.client.pipe({f"{bucket}/a": parquet(IDS), f"{bucket}/b": csv([100])})
    stream = stream_of(bucket, size=100)
    with store.failing(403, lambda line: line.startswith(f"GET /{bucket[5:]}/a ")):
        with pytest.warns(LongtailWarning, match="PermissionError.*is tried again"):
            assert stream.next_batch().keys.tolist() == [100]
        assert stream.next_batch() is None
        assert not stream.idle_for(0)
    assert drain(stream) == IDS


def test_a_file_that_is_replaced_while_it_is_read_is_not_mixed_up(store, bucket):
    store.client.pipe(url := f"{bucket}/a", b"old" * 100)
    with files.opened(url) as file:
        file.read(3)
        store.client.pipe(url, b"new" * 100)
        with pytest.raises(StorageError, match="FileExpired"):
            file.read(30)


def test_a_missing_bucket_is_one_message(store):
    with pytest.raises(StorageError, match=r"cannot list s3://absent/logs: .*does not exist"):
        drain(stream_of("s3://absent/logs"))
    with pytest.raises(InvalidValueError, match="s3://absent/logs does not exist"):
        Source("s3://absent/logs")


def test_a_store_that_has_never_answered_is_not_waited_for(store, bucket):
    with store.failing("reset"), pytest.raises(StorageError, match=f"cannot use {bucket}/a.csv"):
        Source(f"{bucket}/a.csv")


def test_data_may_be_read_under_a_policy_for_its_prefix_alone(store, bucket):
    store.client.pipe(f"{bucket}/team/logs/a.csv", csv(IDS))
    with store.failing(403, lambda line: "logs" not in line):
        assert ids_in(f"{bucket}/team/logs") == ids_in(f"{bucket}/team/logs/*.csv") == IDS


@pytest.mark.parametrize("place", ["logs/", "logs/**", "l*/**/a.csv"])
def test_the_files_of_a_folder_or_pattern_keep_its_host_and_chain(store, bucket, tmp_path, place):
    (tmp_path / "logs/day=1").mkdir(parents=True)
    (tmp_path / "logs/day=1/a.csv").write_bytes(csv(IDS))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("logs/day=1/a.csv", csv(IDS))
    store.client.pipe(
        {f"{bucket}/all.zip": file.getvalue(), f"{bucket}/logs/day=1/a.csv": csv(IDS)}
    )
    for form in (
        f"vault://me:hunter2@host{tmp_path}/{{}}",
        f"vault://host{tmp_path}/{{}}?sig=hunter2",
        f"zip://{{}}::{bucket}/all.zip",
        f"simplecache::{bucket}/{{}}",
        f"blockcache::{bucket}/{{}}",
    ):
        assert Source(form.format(place)).files == [form.format("logs/day=1/a.csv")]
        assert ids_in(form.format(place)) == IDS


@pytest.mark.parametrize(
    ("url", "path", "other", "expected"),
    [
        ("ftp://host/logs", "/logs", "/logs/a.csv", "ftp://host/logs/a.csv"),
        ("ftp://host:21/a/*/b", "/a/*/b", "/a", "ftp://host:21/a"),
        ("ftp://host", "/", "/a.csv", "ftp://host/a.csv"),
        ("hdfs:///logs/", "/logs", "/logs/a.csv", "hdfs:///logs/a.csv"),
        ("abfs://box@me.net/logs", "box/logs", "box/logs/a", "abfs://box@me.net/logs/a"),
        ("zip://::s3://b/a.zip", "", "a.csv", "zip://a.csv::s3://b/a.zip"),
        ("filecache::http://h/", "http://h/", "http://h/a", "filecache::http://h/a"),
    ],
)
def test_only_the_path_of_a_url_is_changed(url, path, other, expected):
    assert with_path(url, path, other) == expected
