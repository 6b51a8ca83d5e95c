"""Waits for a bundle's first version, and tells a path that has none yet from a mistyped one."""

import os
import time

from longtail.errors import CheckpointError
from longtail.serving.bundle import Bundle, is_bundle
from longtail.serving.refusals import log
from longtail.urls import redacted

_LOOK_SECONDS, _REMIND_SECONDS = 0.25, 30


def wait_until_published(name: str, path: str, wait: bool) -> None:
    """Returns once there is something to load, or for the loader to refuse."""
    where = redacted(path) if "://" in path else os.path.abspath(path)
    remind = 0.0
    while reason := why_unpublished(path, wait):
        if time.monotonic() >= remind:
            remind = time.monotonic() + _REMIND_SECONDS
            log.warning("%s: not ready, and waiting for %r: %s", name, where, reason)
        time.sleep(_LOOK_SECONDS)


def why_unpublished(path: str, wait: bool) -> str | None:
    """Says why the bundle must be waited for, if it must.

    Args:
        wait: Whether to wait for a path that does not exist or cannot be reached, or to raise.
    """
    bundle = Bundle(path)
    try:
        exists = bundle.folder.exists("")
        # Listed first, since a writer marks the folder as a bundle before it adds anything else.
        names = bundle.folder.names() if exists else []
        if is_bundle(path):
            return None if bundle.latest() else "it has no version yet"
    except NotADirectoryError:
        return None
    except OSError as error:
        if wait:
            return redacted(str(error))
        raise
    if exists:
        foreign = any(not (name.startswith(".") or name == "lost+found") for name in names)
        return None if foreign else "it is empty"
    if wait:
        return "it does not exist"
    raise CheckpointError(
        f"{bundle} is not a bundle: it does not exist; name the --out of an `export` or the "
        "--publish of a `train`, and add --wait if that is yet to come"
    )
