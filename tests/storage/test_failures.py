"""Full disks, failing files, and other processes."""

import contextlib
import errno
import os
import re
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from plain.stacks import spill_files
from plain.state import random_keys, see, state

import longtail as lt
from longtail.errors import StateError, StorageError
from longtail.storage import Disk, Mapped, Memory

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reaches the files through /proc"),
    pytest.mark.parametrize("tier", [Disk, Mapped]),
]
KEYS = random_keys(20_000)


def trained(tier, folder):
    table = lt.Table(16, name="user", storage=[Memory(10_000), tier(folder / "spill")])
    optimizer = lt.optim.Adagrad([table])
    see(table, optimizer, KEYS)
    return table, lt.nn.Embedding(table), optimizer


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_refuses_the_step_and_changes_nothing(tmp_path, tier):
    table, _, optimizer = trained(tier, tmp_path)
    before = state(table)
    words = f"room for the rows of table 'user' in {re.escape(str(tmp_path))}/spill"
    with files_of_at_most(6 << 20):
        with pytest.raises(StorageError, match=words) as caught:
            see(table, optimizer, random_keys(40_000, seed=1))
        with pytest.raises(StorageError, match=words):
            table.upsert(np.arange(40_000), np.ones((40_000, 16)))
    assert (caught.value.errno, state(table)) == (errno.EFBIG, before)
    optimizer.step()
    assert len(table) == 60_000


def lose_a_write(file):
    with open(file, "r+b") as opened:
        opened.write(bytes(1 << 20))


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 0), lose_a_write])
@pytest.mark.parametrize("first_use", ["step", "save"])
def test_a_failing_file_is_named_and_the_checkpoint_stays_good(tmp_path, tier, damage, first_use):
    table, model, optimizer = trained(tier, tmp_path)
    lt.save(tmp_path / "saved", model)
    saved = state(table)
    (file,) = spill_files(tmp_path)
    damage(file)
    uses = {
        "step": lambda: see(table, optimizer, KEYS),
        "save": lambda: lt.save(tmp_path / "saved", model, keep=1),
        "delta": lambda: lt.save(tmp_path / "saved", model, delta=True, keep=1),
        "lookup": lambda: table.lookup(KEYS[:1]),
        "remove": lambda: table.remove(KEYS[:1]),
        "evict": table.evict,
        "list": table.to_arrow,
    }
    for use in (uses[first_use], *uses.values()):
        with pytest.raises(StorageError, match=f"'user' in {re.escape(str(tmp_path))}/spill"):
            use()
    assert lt.load(tmp_path / "saved", model).version == 1
    assert state(table) == saved


def test_a_killed_process_leaves_nothing_and_shares_nothing(tmp_path, tier):
    code = (
        "import sys, numpy, longtail as lt\n"
        f"table = lt.Table(16, storage=lt.storage.{tier.__name__}(sys.argv[1]))\n"
        "table.upsert(numpy.arange(50_000), numpy.ones((50_000, 16)))\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, tmp_path / "spill"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        table, *_ = trained(tier, tmp_path)
        (ours,), (theirs,) = spill_files(tmp_path), spill_files(tmp_path, other.pid)
        assert not ours.samefile(theirs)
        assert theirs.stat().st_nlink == 0
        other.send_signal(signal.SIGKILL)
    assert os.listdir(tmp_path / "spill") == []
    table.close()
    assert spill_files(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_touch_the_parents_file(tmp_path, tier):
    table, *_ = trained(tier, tmp_path)
    before = state(table)
    if (child := os.fork()) == 0:
        try:
            table.lookup(KEYS)
        except StateError as error:
            os._exit(0 if "forked process" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert state(table) == before
