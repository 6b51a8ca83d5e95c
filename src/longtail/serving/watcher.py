"""Keeps a served model at its bundle's newest whole version."""

import threading
import time

from longtail.checkpoint.files import RemoteFolder
from longtail.serving.follower import Follower
from longtail.serving.refusals import log
from longtail.urls import redacted

_LOOK_SECONDS = 0.05  # For the next version: one `stat`.
_LIST_SECONDS = 1.0  # For gaps, repairs and a folder made anew: a listing.
_REMOTE_FACTOR = 10


def watch(name: str, follower: Follower, closing: threading.Event) -> None:
    """Returns once `closing` is set. Whatever goes wrong, the loaded model keeps serving."""
    slower = _REMOTE_FACTOR if isinstance(follower.bundle.folder, RemoteFolder) else 1
    listed, trouble = time.monotonic(), ""
    while not closing.wait(_LOOK_SECONDS * slower):
        try:
            if follower.has_news() or time.monotonic() > listed + _LIST_SECONDS * slower:
                listed = time.monotonic()
                _refresh(name, follower)
                trouble = ""
            follower.tidy()
        except Exception as error:
            if trouble != (trouble := redacted(repr(error))):
                log.error("%s: cannot follow its bundle: %s", name, trouble)


def _refresh(name: str, follower: Follower) -> None:
    before = follower.current.routes
    if follower.refresh():
        full = follower.current.routes is not before
        say, kind = (log.info, "in full") if full else (log.debug, "as a delta")
        say("%s: version %d, loaded %s", name, follower.current.number, kind)
