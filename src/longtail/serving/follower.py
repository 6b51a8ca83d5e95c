"""Holds a bundle's newest whole version, and each older one until its last request has ended."""

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable

from longtail.bundle.directory import existing
from longtail.errors import CheckpointError, LongtailError, LongtailWarning, StateError
from longtail.files import PathLike
from longtail.outages import StoreError
from longtail.serving.loader import Loader
from longtail.serving.stores.base import StoreDownError
from longtail.serving.stores.tiers import Storage, store_for
from longtail.serving.version import Version

_RETRY_SECONDS = 2.0  # A refused version may only have been half copied.
_RETRY_SHARE = 0.05  # Of the time, at most this much goes on reading it again.


def _warn(version: int, reason: str) -> None:
    warnings.warn(f"version {version} is refused: {reason}", LongtailWarning, stacklevel=2)


class Follower:
    """Keeps a bundle's newest version loaded. Any threads may pin it while one refreshes.

    Args:
        version: Serve just this one.
        refused: Called once for each version that cannot be loaded, with its number and why.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        version: int | None = None,
        storage: Storage = None,
        threads: int = 1,
        refused: Callable[[int, str], None] = _warn,
    ) -> None:
        (self.bundle, self.pinned), self._refused = existing(path, version), refused
        self._loader = Loader(self.bundle, store_for(storage), threads)
        self._pinning, self._refreshing = threading.Lock(), threading.Lock()
        self._users: Counter[Version] = Counter()
        self._current: Version | None = None
        self._retired: list[Version] = []
        self._reasons: dict[int, str] = {}
        self._retry_at = 0.0
        self._newest_seen = 0
        if self.pinned is None:
            self._current = self._first()
        else:
            self._current = self._loader.load(self.bundle.checked(self.pinned), None)

    @property
    def current(self) -> Version:
        """The version that is being served. To score with it, pin it."""
        if self._current is None:
            raise StateError(f"the predictor of {self.bundle} is closed")
        return self._current

    @property
    def is_closed(self) -> bool:
        return self._current is None

    def pin(self) -> Version:
        """Returns the current version, and keeps it loaded until `unpin`."""
        with self._pinning:
            self._users[version := self.current] += 1
        return version

    def unpin(self, version: Version) -> None:
        with self._pinning:
            self._users[version] -= 1

    def has_next_version(self) -> bool:
        """Looks quickly for the next version. `refresh` also finds what this misses."""
        return self.pinned is None and self.bundle.is_finished(self._newest_seen + 1)

    def refresh(self) -> bool:
        """Moves to the newest whole version, and tells whether that is another one."""
        try:
            with self._refreshing:
                old = self.current
                if self.pinned is None:
                    new = self._newest(old)
                else:
                    new = self._loader.load(old.number, None) if old.view.failed else None
                if new is None or new is old:
                    return False
                self.move_to(new)
                return True
        finally:
            self.release_retired()

    def load(self, number: int) -> Version:
        """Loads a version beside the current one. It must be moved to, or retired."""
        self._loader.broken.clear()
        return self._loader.load(number, self.current)

    def move_to(self, version: Version) -> None:
        """Serves a loaded version, and retires the one before it."""
        with self._pinning:
            old, self._current = self._current, version
        self.retire(old)

    def retire(self, version: Version | None) -> None:
        """Marks a version to be let go of, unless it is the current one."""
        if version and version is not self._current:
            self._retired.append(version)

    def release_retired(self) -> bool:
        """Lets go of the old versions that no request uses any more. Tells whether that is all."""
        with self._refreshing:
            with self._pinning:
                drained = [version for version in self._retired if not self._users[version]]
                for version in drained:
                    del self._users[version]
            for version in drained:
                self._retired.remove(version)
                version.view.release()
            return not self._retired

    def close(self) -> None:
        with self._refreshing, self._pinning:
            self._retired += [self._current] if self._current else []
            self._current = None
        self.release_retired()

    def _first(self) -> Version:
        report, self._refused = self._refused, lambda *_: None
        version = self._newest(None)
        reasons = [f"version {number}: {reason}" for number, reason in self._reasons.items()]
        if version is None and not reasons:
            raise CheckpointError(f"the bundle {self.bundle} has no version yet")
        if version is None:
            raise CheckpointError(
                "\n  ".join([f"no version of {self.bundle} can be loaded:", *reasons[:10]])
            )
        self._refused = report
        for number, reason in self._reasons.items():
            report(number, reason)
        return version

    def _newest(self, current: Version | None) -> Version | None:
        """Loads the newest whole version from `current` on, if there is one."""
        started = time.monotonic()
        if retrying := started >= self._retry_at:
            self._loader.broken.clear()
        numbers = self._candidates(current)
        base = None if current is None or current.view.failed else current
        found, failed = None, False
        for number in reversed(numbers):
            if not retrying and number in self._reasons:
                continue
            try:
                found = self._loader.load(number, base)
                break
            except StoreError:  # Which says nothing of the version.
                raise
            except LongtailError as error:
                failed = True
                self._refuse(number, str(error))
                if isinstance(error, StoreDownError):  # The next refresh tries again.
                    self._retry_at = 0.0
                    return None
        if found is not None and found is not current:
            self._reasons = {
                n: why for n, why in self._reasons.items() if found.number < n <= numbers[-1]
            }
        if failed and retrying:
            now = time.monotonic()
            self._retry_at = now + max(_RETRY_SECONDS, (now - started) / _RETRY_SHARE)
        return found

    def _candidates(self, current: Version | None) -> list[int]:
        """The versions from `current` on, ascending. In an emptied folder, numbers start again."""
        folders, oldest = self.bundle.folders(), 0
        if current and self.bundle.run() in (None, current.manifest.run):
            oldest = current.number
            if not self.bundle.is_finished(oldest):
                lower = (number for number in folders if number < oldest)
                oldest = min((n for n in lower if self._is_later(n, current)), default=oldest)
        numbers = [n for n in folders if n >= oldest and self.bundle.is_finished(n)]
        self._newest_seen = max(numbers, default=oldest)
        return numbers

    def _is_later(self, number: int, current: Version) -> bool:
        try:
            return self.bundle.manifest(number).time > current.manifest.time
        except LongtailError:
            return False

    def _refuse(self, number: int, reason: str) -> None:
        known = number in self._reasons
        self._reasons[number] = reason
        if not known:
            self._refused(number, reason)
