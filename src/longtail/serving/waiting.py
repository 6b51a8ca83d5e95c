"""Waits for a bundle's first version, and tells a path that has none yet from a mistyped one."""

import os
import time

from longtail.errors import CheckpointError
from longtail.serving.bundle import Bundle, is_bundle
from longtail.serving.refusals import log
from longtail.urls import redacted

_LOOK_SECONDS, _REMIND_SECONDS = 0.25, 30
_HINT = "name the --out of an `export`, or the --publish of a `train`"


def wait_until_published(name: str, path: str, wait: bool) -> None:
    """Returns once the bundle has a version. Until then it says in the log what it waits for."""
    where = redacted(path) if "://" in path else os.path.abspath(path)
    remind = 0.0
    while reason := why_unpublished(path, wait):
        if time.monotonic() >= remind:
            remind = time.monotonic() + _REMIND_SECONDS
            log.warning("%s: not ready, and waiting for %r: %s", name, where, reason)
        time.sleep(_LOOK_SECONDS)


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
                    f"{bundle} is not a bundle: it does not exist; {_HINT}, and add --wait if "
                    "that is yet to come"
                )
            if _is_empty(bundle):
                return "it is empty"
            if not is_bundle(path):  # A writer may have begun meanwhile.
                raise CheckpointError(f"{bundle} is not a bundle; {_HINT}")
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
