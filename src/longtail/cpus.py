"""Controls this process's threads: their cores, their part of the cache, and their scheduling."""

import atexit
import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from longtail.cgroups import cpu_quota
from longtail.errors import InvalidValueError

# OpenMP's threads would spin a hundred times as long, even on a core that the thread which they
# await needs. Beside one busy process, that makes a step take over twice as long.
_SPINS = "3000"
_BLAS_SPINS = "16"  # As a power of two. NumPy's threads would spin for 0.1 s after each product.
CPU_INFO = Path("/proc/cpuinfo")
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


def cores() -> int:
    """Counts the cores that this process may use, or that its container's quota pays for."""
    allowed = len(_allowed())
    return min(allowed, math.ceil(cpu_quota() or allowed))


def cpu_flags() -> set[str]:
    """Names this CPU's maker and instructions as Linux does. Elsewhere the set is empty."""
    try:
        return set(CPU_INFO.read_text().split())
    except OSError:
        return set()


def confine(cpus: str | None = None, cache_ways: int | None = None) -> None:
    """Applies `--cpus`, `--cache-ways` and any CPU quota. Call it before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPINS)
    chosen = None if cpus is None else _available(cpus)
    if cache_ways is not None:
        from longtail.resctrl import Reservation

        reservation = Reservation(cache_ways)
        atexit.register(reservation.release)
        _for_each_thread(reservation.add)
    if chosen:
        _for_each_thread(lambda thread: os.sched_setaffinity(thread, chosen))
    if chosen or cores() < len(_allowed()):
        # torch knows of no quota, and on some platforms counts cores that it may not use.
        physical = len(set(map(_core_of, _allowed())))
        os.environ.setdefault("OMP_NUM_THREADS", str(min(physical, cores())))


def stop_preempting(name: str) -> None:
    """Has the threads of this name wait for a core when they wake, rather than seize one.

    Their share of the time is unchanged. It does nothing off Linux, or where it is not allowed.
    """

    def apply(thread: int) -> None:
        with contextlib.suppress(OSError):
            named = Path(f"/proc/self/task/{thread}/comm").read_bytes() == f"{name}\n".encode()
            if named and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))

    with contextlib.suppress(OSError):
        _for_each_thread(apply)


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _available(text: str) -> set[int]:
    if not hasattr(os, "sched_setaffinity"):
        raise InvalidValueError("--cpus needs Linux; leave it out")
    chosen, allowed = _parse(text), _allowed()
    if missing := chosen - allowed:
        raise InvalidValueError(
            f"--cpus names {_listed(missing)}, which this process cannot use; "
            f"choose from {_listed(allowed)}"
        )
    return chosen


def _parse(text: str) -> set[int]:
    chosen: set[int] = set()
    for part in text.split(","):
        found = _RANGE.fullmatch(part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not span:
            raise InvalidValueError(
                f"--cpus cannot be {text!r}; list numbers and rising ranges, such as 0-3,8"
            )
        chosen.update(span)
    return chosen


def _listed(cpus: set[int]) -> str:
    starts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    ends = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _core_of(cpu: int) -> str:
    """Identifies a CPU's physical core, whose hardware threads matrix products cannot share."""
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _for_each_thread(apply: Callable[[int], None]) -> None:
    """Calls `apply` on every thread of the process."""
    # Linux keeps these settings by thread. One that starts later takes those of its parent.
    done: set[int] = set()
    while new := set(_threads()) - done:
        for thread in new:
            with contextlib.suppress(ProcessLookupError):
                apply(thread)
        done |= new


def _threads() -> Iterable[int]:
    return map(int, os.listdir("/proc/self/task"))
