"""The control groups around this process, through which Linux limits a container."""

import contextlib
import re
from pathlib import Path

PROC, MOUNTS = Path("/proc"), Path("/sys/fs/cgroup")


def folders(controller: str) -> list[Path]:
    """Lists the process's group and all above it. In a container, only the topmost may exist.

    Args:
        controller: Such as "memory", for version 1 of cgroups. Empty for version 2.
    """
    names = rf"(?:[^:]*,)?{controller}(?:,[^:]*)?" if controller else ""
    try:
        found = re.search(rf"^\d+:{names}:/(.*)$", (PROC / "self/cgroup").read_text(), re.MULTILINE)
    except (OSError, ValueError):
        return []
    groups = [Path(found[1]), *Path(found[1]).parents] if found else []
    return [MOUNTS / controller / group for group in groups]


def cpu_quota() -> float | None:
    """Finds how many cores' worth of time the tightest group allows, if any sets a limit."""
    quotas = []
    for controller, files in [
        ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
        ("", ["cpu.max"]),
    ]:
        for folder in folders(controller):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1 in version 1.
                words = " ".join((folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)
