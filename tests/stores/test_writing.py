"""Checkpoints, leases and bundles in an object store that fails."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from plain.models import Net
from plain.state import model_state
from serving.handmade import Client, Handmade, serving, until

import longtail as lt
from longtail import outages, stores
from longtail.checkpoint import lease
from longtail.checkpoint.files import open_folder
from longtail.errors import InvalidValueError, LongtailWarning, StateError, StorageError
from longtail.run.folder import RunFolder


def published(made, rows):
    """As a trainer does it: again, until it works."""
    return outages.wait_out(lambda: made.publish(rows))


@pytest.mark.parametrize("fault", ["reset", 503, 403, "lost answer"])
def test_a_save_gets_through_failed_requests(store, bucket, monkeypatch, fault):
    monkeypatch.setattr(outages, "_TICK_SECONDS", 0.001)
    model, counter = Net(), itertools.count(1)
    lt.save(url := f"{bucket}/saves", model)
    with store.failing(fault, lambda line: line[:3] in ("PUT", "DEL") and next(counter) % 3 == 1):
        assert lt.save(url, model, keep=1) == 2
    assert store.faults > 2
    assert lt.load(url, loaded := Net()).version == 2
    assert model_state(loaded) == model_state(model)
    assert not store.client.exists(f"{url}/v00000001")


def test_a_long_outage_is_warned_of_once(store, bucket, monkeypatch):
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0)
    (folder := open_folder(bucket)).write("a", [b"1"])
    with store.failing(500, times=3), pytest.warns(LongtailWarning, match="waiting for") as said:
        assert folder.read("a").tobytes() == b"1"
    assert len(said) == 1


def test_a_lease_is_renewed_again_after_an_outage(store, bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.3)
    with open_folder(bucket).locked():
        with store.failing("reset"):
            until(lambda: store.faults > 2)
            before = store.client.cat(f"{bucket}/.lock")
        until(lambda: store.client.cat(f"{bucket}/.lock") != before)
    assert not store.client.exists(f"{bucket}/.lock")


def test_a_writer_that_was_replaced_during_an_outage_writes_nothing(store, bucket):
    folder = open_folder(bucket)
    with folder.locked(), ThreadPoolExecutor(1) as pool:
        with store.failing("reset", lambda line: line.startswith("PUT")):
            writing = pool.submit(folder.write, "part", [b"stale"])
            until(lambda: store.faults)
            store.client.pipe(f"{bucket}/.lock", b'{"token": "another"}')
            with pytest.raises(StateError, match="another writer took over"):
                writing.result()
        assert not folder.exists("part")


def test_a_mistyped_bucket_is_not_made(store):
    with pytest.raises(StorageError, match=r"s3://mistyped/saves: .*bucket does not exist"):
        lt.save("s3://mistyped/saves", Net())
    assert not store.client.exists("s3://mistyped")


def test_an_empty_folder_from_a_console_may_become_a_run(store, bucket):
    store.client.call_s3("put_object", Bucket=bucket[5:], Key="run/")
    RunFolder(f"{bucket}/run").check_usable()
    assert Handmade(f"{bucket}/run").publish() == 1
    store.client.pipe(f"{bucket}/other/notes.txt", b"mine")
    with pytest.raises(InvalidValueError, match="is not a run"):
        RunFolder(f"{bucket}/other").check_usable()


def test_a_restart_waits_for_a_dead_machines_leases_to_end(store, bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 6)
    (folder := RunFolder(f"{bucket}/run")).check_usable()
    for place, seconds in {folder.path: 1.5, folder.checkpoints: 2}.items():
        claim = {"host": "elsewhere", "pid": 1, "until": time.time() + seconds, "token": "dead"}
        store.client.pipe(f"{place}/.lock", json.dumps(claim).encode())
    with pytest.warns(LongtailWarning, match="claimed by a process on elsewhere"), folder.claim():
        assert lt.save(folder.checkpoints, Net()) == 1


@pytest.mark.filterwarnings("ignore:.*is claimed by")
def test_a_live_trainers_lease_is_refused_once_it_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 3)
    with (
        RunFolder(bucket).claim(),
        pytest.raises(InvalidValueError, match="another process is training"),
        RunFolder(bucket).claim(),
    ):
        pass


@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_publishing_fails_soon_in_an_outage_and_a_server_keeps_serving(
    store, bucket, monkeypatch, fault
):
    (made := Handmade(url := f"{bucket}/bundle")).publish()
    with serving(url) as server:
        first = (client := Client(server.url)).score()
        with store.failing(fault), monkeypatch.context() as patch:
            patch.setattr(stores, "SILENCE_SECONDS", 0.1)
            for _ in range(3):
                with pytest.raises(StorageError, match=f"cannot use {url}"):
                    made.publish({"ann": 5})
            assert client.score() == first
        assert published(made, {"ann": 5}) == 2
        until(lambda: client.score() == (2, first[1] + 4))


def test_a_slow_upload_is_no_outage(store, bucket, monkeypatch):
    monkeypatch.setattr(stores, "_SLOW_SECONDS", 0.01)
    made, slow = Handmade(bucket), threading.Event()

    def delay(line):
        if line.startswith("PUT") and "rows" in line:
            count = len(store.requests)
            until(lambda: len(store.requests) > count + 2)  # Those that ask if the store is there.
            slow.set()

    with store.failing("reset", delay):
        assert made.publish() == 1
    assert slow.is_set()


def test_a_version_whose_confirmation_was_lost_is_not_taken_for_another_runs(store, bucket):
    (made := Handmade(bucket)).publish()
    with (
        store.failing("lost answer", lambda line: store.faults or "2/manifest" in line),
        pytest.raises(StorageError),
    ):
        made.publish({"ann": 5})
    assert store.client.exists(f"{bucket}/v00000002/manifest.json")
    assert store.client.exists(f"{bucket}/.lock")
    version = published(made, {"ann": 5, "bob": 6})
    assert (live := lt.Predictor(bucket)).version == version
    assert live.predict([{"user": "ann", "item": "bob", "tags": [], "price": 0}])["score"] == [11]
