"""Reserves ways of the last-level cache through Linux's resctrl file system.

Ways move from the default group to a group of this process, and back. A group whose folder nobody
has locked has lost its process, so whoever comes next hands its ways back: no other record is kept.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from longtail.errors import InvalidValueError, LongtailWarning, StorageError

_ROOT = "LONGTAIL_RESCTRL"
_PREFIX = "longtail-"
_CACHES = ("L3", "L3DATA", "L3CODE")  # The last two, where it is mounted with `-o cdp`.

# By resource and cache id, a bit for each way.
_Masks = dict[tuple[str, str], int]


class Reservation:
    """A reservation of some ways of every last-level cache, which no other group may fill."""

    def __init__(self, ways: int) -> None:
        if ways < 1:
            raise InvalidValueError(f"--cache-ways must be at least 1, not {ways}")
        self._root, self._pid = Path(os.environ.get(_ROOT) or "/sys/fs/resctrl"), os.getpid()
        infos = [self._root / "info" / name for name in _CACHES]
        if not (info := next((one for one in infos if (one / "cbm_mask").exists()), None)):
            raise InvalidValueError(
                f"--cache-ways needs cache allocation (Intel RDT or AMD PQoS) through resctrl, and "
                f"{self._root} has none. Most virtual machines lack it; where /proc/cpuinfo lists "
                f"cat_l3, run `mount -t resctrl resctrl {self._root}`. Or leave the flag out"
            )
        with self._explained(), _locked(self._root):
            self._fewest = max(1, int((info / "min_cbm_bits").read_text()))
            self._of_devices = int((info / "shareable_bits").read_text(), 16)
            self._sweep()
            self._group = self._adopt(ways) or self._create(ways)
            self._lock: int | None = _lock(self._group)

    def add(self, thread: int) -> None:
        """Moves a thread into the group, and with it those that it starts."""
        with self._explained():
            _write(self._group / "tasks", f"{thread}\n", append=True)

    def release(self) -> None:
        """Hands the ways back."""
        if self._lock is None or os.getpid() != self._pid:
            return
        lock, self._lock = self._lock, None
        fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may hold a copy of it.
        os.close(lock)
        try:
            with _locked(self._root):
                self._sweep()
        except (OSError, ValueError) as error:
            message = f"{self._group} still holds its cache ways: {error}"
            warnings.warn(message, LongtailWarning, stacklevel=2)

    def _create(self, ways: int) -> Path:
        default = _masks(self._root)
        others = {group.name: _masks(group) for group in self._groups()}
        own = {
            key: self._choose(ways, mask, {name: one.get(key, 0) for name, one in others.items()})
            for key, mask in default.items()
        }
        group = self._root / f"{_PREFIX}{self._pid}-{secrets.token_hex(3)}"
        group.mkdir()
        try:
            _set_masks(group, own)
            _set_masks(self._root, {key: mask & ~own[key] for key, mask in default.items()})
        except OSError as error:
            error.strerror = self._reason(error)  # The removal will overwrite it.
            _remove(group)
            raise
        # This only keeps later groups off the ways, and is refused if L2 is shared, for example.
        with contextlib.suppress(OSError):
            _write(group / "mode", "exclusive\n")
        return group

    def _choose(self, ways: int, default: int, others: dict[str, int]) -> int:
        """Picks ways at either end of the default mask, since Intel wants contiguous masks."""
        most = default.bit_count() - self._fewest
        if not self._fewest <= ways <= most:
            allowed = f"from {self._fewest} to {most}" if self._fewest <= most else "none"
            raise InvalidValueError(
                f"--cache-ways cannot be {ways}: all other processes now share "
                f"{default.bit_count()} ways and must keep {self._fewest}, so {allowed} can be had"
            )
        run = (1 << ways) - 1
        ends = [run * (default & -default), run << (default.bit_length() - ways)]
        for mask in sorted(ends, key=lambda mask: (mask & self._of_devices).bit_count()):
            if mask & default == mask and not any(mask & other for other in others.values()):
                return mask
        users = ", ".join(name for name, mask in others.items() if mask & default) or "none"
        raise InvalidValueError(
            f"--cache-ways finds no {ways} ways at an end of {default:x} that only the default "
            f"group uses (the other groups there: {users}); ask for fewer, or narrow those groups"
        )

    def _adopt(self, ways: int) -> Path | None:
        """Finds an abandoned group with this many ways, to reuse."""
        # Otherwise processes that restart in turn would strand ever more ways behind each other.
        for group in self._abandoned():
            if {mask.bit_count() for mask in _masks(group).values()} == {ways}:
                return group
        return None

    def _sweep(self) -> None:
        while any(map(self._hand_back, self._abandoned())):
            pass

    def _hand_back(self, group: Path) -> bool:
        """Returns a group's ways to the default group, unless another's lie between them."""
        default, own = _masks(self._root), _masks(group)
        joined = {key: mask | own.get(key, 0) for key, mask in default.items()}
        if any(_runs(joined[key]) > _runs(mask) for key, mask in default.items()):
            return False
        _write(group / "mode", "shareable\n")
        _set_masks(self._root, joined)
        _remove(group)
        return True

    def _groups(self) -> list[Path]:
        return sorted(file.parent for file in self._root.glob("*/schemata"))

    def _abandoned(self) -> Iterator[Path]:
        for group in self._groups():
            if group.name.startswith(_PREFIX):
                try:
                    os.close(_lock(group, fcntl.LOCK_NB))
                except BlockingIOError:
                    continue
                yield group

    def _reason(self, error: OSError) -> str:
        """Returns the kernel's own explanation of a failure, or else the error's text."""
        with contextlib.suppress(OSError):
            status = (self._root / "info" / "last_cmd_status").read_text().strip()
            if status != "ok" and error.errno in (errno.EINVAL, errno.ENOSPC):
                return status
        return error.strerror or str(error)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ProcessLookupError:
            raise
        except OSError as error:
            way_out = "run as root" if isinstance(error, PermissionError) else "leave the flag out"
            where = error.filename or self._root
            raise StorageError(f"--cache-ways: {where}: {self._reason(error)}; {way_out}") from None


def _masks(group: Path) -> _Masks:
    masks = {}
    for line in (group / "schemata").read_text().splitlines():
        resource, _, caches = line.strip().partition(":")
        if resource in _CACHES and "=" in caches:
            for cache, mask in (one.split("=") for one in caches.split(";")):
                masks[resource, cache] = int(mask, 16)
    return masks


def _set_masks(group: Path, masks: _Masks) -> None:
    """Sets a group's cache masks in one atomic write. Its other resources are left as they are."""
    lines: dict[str, list[str]] = {}
    for (resource, cache), mask in masks.items():
        lines.setdefault(resource, []).append(f"{cache}={mask:x}")
    _write(group / "schemata", "".join(f"{name}:{';'.join(lines[name])}\n" for name in lines))


def _runs(mask: int) -> int:
    return (mask & ~(mask << 1)).bit_count()


def _write(file: Path, text: str, *, append: bool = False) -> None:
    with file.open("ab" if append else "wb", buffering=0) as opened:
        opened.write(text.encode())


def _remove(group: Path) -> None:
    try:
        group.rmdir()  # The kernel takes a group's files with it.
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        shutil.rmtree(group)  # An ordinary folder that stands in for resctrl.


def _lock(folder: Path, flags: int = 0) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    """Locks resctrl, as the kernel's documentation asks of every program that changes groups."""
    descriptor = _lock(root)
    try:
        yield
    finally:
        os.close(descriptor)
