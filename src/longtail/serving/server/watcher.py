"""Waits for a bundle's first version, and then keeps a served model at its newest."""

import os
import threading
import time

from longtail.bundle.directory import BUNDLE_HINT, Bundle, is_bundle
from longtail.checkpoint.files import RemoteFolder
from longtail.errors import CheckpointError
from longtail.serving.follower import Follower
from longtail.serving.refusals import log
from longtail.urls import redacted

_RETRY_SECONDS, _REMIND_SECONDS = 0.25, 30
_LOOK_SECONDS = 0.05  # For the next version: one `stat`.
_LIST_SECONDS = 1.0  # For gaps, repairs and a folder made anew: a listing.
_REMOTE_FACTOR = 10


def wait_until_published(name: str, path: str, wait: bool) -> None:
    """Returns once the bundle has a version. Until then it says in the log what it waits for."""
    where = redacted(path) if "://" in path else os.path.abspath(path)
    remind = 0.0
    while reason := why_unpublished(path, wait):
        if time.monotonic() >= remind:
            remind = time.monotonic() + _REMIND_SECONDS
            log.warning("%s: not ready, and waiting for %r: %s", name, where, reason)
        time.sleep(_RETRY_SECONDS)


def why_unpublished(path: str, wait: bool) -> str | None:
    """Says why the bundle must be waited for, if it must. Raises for a path that is a mistake.

    Args:
        wait: Whether to wait for a path that does not exist or cannot be reached.
    """
    bundle = Bundle(path)
    try:
        if not is_bundle(path):
            if not bundle.folder.exists(""):
                if wait:
                    return "it does not exist"
                raise CheckpointError(
                    f"{bundle} is not a bundle: it does not exist; {BUNDLE_HINT}, and add --wait "
                    "if that is yet to come"
                )
            if _is_empty(bundle):
                return "it is empty"
            if not is_bundle(path):  # A writer may have begun meanwhile.
                raise CheckpointError(f"{bundle} is not a bundle; {BUNDLE_HINT}")
        return None if bundle.latest() else "it has no version yet"
    except OSError as error:
        if wait:
            return redacted(str(error))
        raise


def _is_empty(bundle: Bundle) -> bool:
    try:
        return all(name.startswith(".") or name == "lost+found" for name in bundle.folder.names())
    except NotADirectoryError:
        return False


def watch(name: str, follower: Follower, closing: threading.Event) -> None:
    """Loads new versions until `closing` is set. On any error, the loaded one keeps serving."""
    slower = _REMOTE_FACTOR if isinstance(follower.bundle.folder, RemoteFolder) else 1
    listed, trouble = time.monotonic(), ""
    while not closing.wait(_LOOK_SECONDS * slower):
        try:
            if follower.has_next_version() or time.monotonic() > listed + _LIST_SECONDS * slower:
                listed = time.monotonic()
                _refresh(name, follower)
                trouble = ""
            follower.release_retired()
        except Exception as error:
            if trouble != (trouble := redacted(repr(error))):
                log.error("%s: cannot follow its bundle: %s", name, trouble)


def _refresh(name: str, follower: Follower) -> None:
    before = follower.current.routes
    if follower.refresh():
        full = follower.current.routes is not before
        say, kind = (log.info, "in full") if full else (log.debug, "as a delta")
        say("%s: version %d, loaded %s", name, follower.current.number, kind)
