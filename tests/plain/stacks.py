"""The stacks of storage tiers that the contract suite covers, each a function of a folder."""

import contextlib
import os
from pathlib import Path

from longtail import _core
from longtail.storage import Disk, Mapped, Memory

# The suite's rows take 50 to 100 bytes, it has up to 4,000, and a batch has about 450.
STACKS = {
    "disk": lambda path: [Disk(path)],
    "mapped": lambda path: [Mapped(path)],
    "memory with a limit": lambda path: [Memory("1GiB")],
    "lfu of 5%": lambda path: [Memory(15_000), Disk(path)],
    "lru of half": lambda path: [Memory(150_000, "lru"), Disk(path)],
    "one row": lambda path: [Memory(100), Mapped(path)],
    "no row": lambda path: [Memory(1), Mapped(path, 1), Disk(path)],
    "four tiers": lambda path: [
        Memory(5000, "lru"),
        Memory(9000),
        Mapped(path, 40_000),
        Disk(path),
    ],
}
if os.path.exists("/sys/devices/system/node/node0") and not _core.try_numa_node(0):
    STACKS["a node"] = lambda path: [Memory(numa_node=0)]
    STACKS["a node between"] = lambda path: [Memory(5000), Memory(50_000, numa_node=0), Disk(path)]


def spill_files(folder, process="self"):
    """The open files in `folder`/spill, which have no other names. Linux only."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [link] * os.readlink(link).startswith(f"{folder}/spill/")
    return found
