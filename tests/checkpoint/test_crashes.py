"""Whatever goes wrong during a save, the last version stays loadable."""

import errno
import itertools
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
from plain.models import Net, optimizers_of, train
from plain.state import model_state

import longtail as lt
from longtail.checkpoint.files import Folder
from longtail.checkpoint.manifest import SavedTable
from longtail.errors import LongtailWarning


@pytest.fixture
def model(tmp_path):
    """Saved once to tmp_path / "ckpt", in the state `model.saved`, and trained since."""
    model = Net(admit=lt.admit.Counter(2), evict=lt.evict.Idle(1))
    optimizers = optimizers_of(model)
    train(model, optimizers, range(2))
    lt.save(tmp_path / "ckpt", model)
    model.saved = model_state(model)
    train(model, optimizers, range(2, 4))
    return model


def loaded_state(path):
    with warnings.catch_warnings(action="ignore", category=LongtailWarning):
        lt.load(path, loaded := Net(admit=lt.admit.Counter(2)))
    return model_state(loaded)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_each_write_loses_nothing(tmp_path, monkeypatch, model, delta, error):
    def failing(call):
        def wrapper(*args):
            if next(calls) == fail_at:
                raise error
            return call(*args)

        return wrapper

    for owner, name in ((os, "fsync"), (os, "replace"), (Folder, "write"), (Folder, "make")):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    for fail_at in itertools.count():  # noqa: B007
        calls = itertools.count()
        try:
            version = lt.save(tmp_path / "ckpt", model, delta=delta)
            break
        except (lt.LongtailError, KeyboardInterrupt):
            assert loaded_state(tmp_path / "ckpt") == model.saved
    assert fail_at > 15
    assert version == 2
    assert loaded_state(tmp_path / "ckpt") == model_state(model)  # No change was forgotten.


def test_a_file_that_cannot_grow_is_reported_and_cleared_away(tmp_path, model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(lt.LongtailError, match=r"cannot write to .*ckpt.*too large"):
            lt.save(tmp_path / "ckpt", model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.glob("ckpt/v*")] == ["v00000001"]
    assert loaded_state(tmp_path / "ckpt") == model.saved


def test_a_full_disk_is_reported_by_name(tmp_path, monkeypatch, model):
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    where = Folder.where
    monkeypatch.setattr(
        Folder,
        "where",
        lambda self, name="": "/dev/full" if "table1" in name else where(self, name),
    )
    with pytest.raises(OSError, match=r"ckpt.*No space left") as caught:
        lt.save(tmp_path / "ckpt", model, delta=True)
    assert isinstance(caught.value, lt.LongtailError)
    assert caught.value.errno == errno.ENOSPC
    monkeypatch.undo()
    assert loaded_state(tmp_path / "ckpt") == model.saved


def test_a_power_cut_keeps_a_whole_version_and_any_save_that_returned(tmp_path, monkeypatch, model):
    """Models a disk on which only synced contents and synced directory entries survive."""
    root, durable, images = tmp_path / "ckpt", {}, []

    def note(path):
        if path.is_dir():
            durable[path.stat().st_ino] = {e.name: e.inode() for e in os.scandir(path)}
        else:
            durable[path.stat().st_ino] = path.read_bytes()

    def fsync(descriptor):
        status = os.fstat(descriptor)
        note(next(p for p in [root, *root.rglob("*")] if p.stat().st_ino == status.st_ino))
        images.append(dict(durable))
        assert stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)

    def rebuild(image, inode, path: Path):
        if isinstance(contents := image.get(inode, {}), bytes):
            path.write_bytes(contents)
            return
        path.mkdir()
        for name, child in contents.items():
            rebuild(image, child, path / name)

    for path in [root, *root.rglob("*")]:
        note(path)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("longtail.checkpoint.parts._IN_FLIGHT", 1)
    lt.save(root, model, keep=1)
    monkeypatch.undo()
    states = []
    for image in images:
        rebuild(image, root.stat().st_ino, tmp_path / "after")
        states.append(loaded_state(tmp_path / "after"))
        shutil.rmtree(tmp_path / "after")
    new = states.index(model_state(model))
    assert states == [model.saved] * new + [model_state(model)] * (len(states) - new)
    assert new > 5


def test_a_killed_save_is_passed_over_and_then_cleared_away(tmp_path, model):
    (tmp_path / "ckpt/v00000002").mkdir()
    (tmp_path / "ckpt/v00000002/table7-rows0.arrow").write_text("x")
    with pytest.warns(LongtailWarning, match="v00000002/manifest.json is missing"):
        assert lt.load(tmp_path / "ckpt", Net(admit=lt.admit.Counter(2))).version == 1
    assert lt.save(tmp_path / "ckpt", model) == 2
    assert not (tmp_path / "ckpt/v00000002/table7-rows0.arrow").exists()


def test_no_write_outlives_a_failed_save(tmp_path, monkeypatch, model):
    def slow(*args):
        time.sleep(0.02)
        write(*args)

    def interrupt(_):
        raise KeyboardInterrupt

    write = Folder.write
    monkeypatch.setattr(Folder, "write", slow)
    monkeypatch.setattr(SavedTable, "rows", property(interrupt), raising=False)
    with pytest.raises(KeyboardInterrupt) as caught:  # Which keeps the save's frames alive.
        lt.save(tmp_path / "ckpt", model)
    assert not [one for one in threading.enumerate() if "longtail-checkpoint" in one.name], caught
    assert [path.name for path in tmp_path.glob("ckpt/v*")] == ["v00000001"]


ENDING = """
import atexit, sys, threading, longtail as lt
model = lt.nn.Embedding(lt.Table(2))
model.table.upsert(range(1000), [[1, 2]] * 1000)
def look_up(keys=lt.keys(range(1000))):
    while True:
        model.table.lookup(keys)
def save_late():
    threading.main_thread().join()
    lt.save(sys.argv[1], model)
threading.Thread(target=look_up, daemon=True).start()
threading.Thread(target=save_late).start()
atexit.register(lambda: lt.save(sys.argv[2], model))
"""


def test_a_script_may_end_with_saves_to_come_and_a_daemon_thread_in_the_core(tmp_path):
    places = [tmp_path / "thread", f"dir::file://{tmp_path}/atexit"]
    ended = subprocess.run([sys.executable, "-c", ENDING, *places], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    for place in places:
        lt.load(place, loaded := lt.nn.Embedding(lt.Table(2)))
        assert len(loaded.table) == 1000
