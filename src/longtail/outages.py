"""Tells a remote store's outage from its refusal, and waits either out."""

import errno
import math
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from longtail.errors import LongtailWarning, StorageError

T = TypeVar("T")

REFUSAL_SECONDS = 15.0  # Credentials are renewed, and a new policy spreads, within seconds.
GRACE_SECONDS = 5.0  # How long a store is still waited for after a signal.

_QUIET_SECONDS = 2.0  # A shorter outage is not worth a warning.
_TICK_SECONDS, _LONGEST_PAUSE = 0.05, 2.0
# Each client has its own classes, and botocore's and aiohttp's are not `OSError`s.
_BROKEN_LINK = re.compile(
    r"Connection|Connector|Timeout|Disconnected|gaierror|EOFError|IncompleteRead|ClientPayload"
    r"|HTTPClientError|ServiceRe(quest|sponse)Error"
)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_MISUSE = (NotImplementedError, TypeError, ValueError, LookupError)
_CHANGED = 412  # The object was replaced while it was being read.

_thread = threading.local()
_deadline = math.inf


class StoreError(StorageError):
    """A remote store could not be reached, or refused a call.

    Attributes:
        outage: whether it could not be reached, or said that the fault is its own.
        patience: for how many seconds the call is worth trying again.
    """

    outage = False
    patience = 0.0


def store_error(url: str, error: BaseException, *, known: bool) -> StoreError:
    """Wraps a client's error. Only a store that is `known` to have answered is waited for."""
    failure = StoreError(f"cannot use {url}: {type(error).__name__}: {error}")
    failure.outage = is_outage(error)
    if known and failure.outage:
        failure.patience = math.inf
    elif known and http_status(error) != _CHANGED and not isinstance(error, _MISUSE):
        failure.patience = REFUSAL_SECONDS
    return failure


def is_outage(error: BaseException) -> bool:
    """Whether a client's error is of a broken link, or of a server that is down or busy."""
    if status := http_status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    return any(
        getattr(cause, "errno", None) in _NO_ROUTE
        or any(_BROKEN_LINK.search(kind.__name__) for kind in type(cause).__mro__)
        for cause in _causes(error)
    )


def http_status(error: BaseException) -> int | None:
    """Finds the HTTP status in an error of botocore, aiohttp, Azure's client or gcsfs."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(cause, name, None), int) and status >= 400:
                return status
    return None


def wait_out(call: Callable[[], T]) -> T:
    """Repeats `call` until the store lets it through. Calls within it are not repeated alone."""
    if getattr(_thread, "waits", False):
        return call()
    start, warned, _thread.waits = time.monotonic(), False, True
    try:
        while True:
            try:
                return call()
            except StoreError as error:
                waited = time.monotonic() - start
                if waited >= error.patience or is_stopping():
                    raise
                if waited > _QUIET_SECONDS and not warned:
                    warnings.warn(f"{error}; waiting for the store", LongtailWarning, stacklevel=2)
                    warned = True
                _pause(min(_TICK_SECONDS + waited / 4, _LONGEST_PAUSE))
    finally:
        _thread.waits = False


def stop_waiting(soon: bool = True) -> None:
    """Ends all waits after `GRACE_SECONDS`, since the process is to stop. False takes that back."""
    global _deadline
    _deadline = time.monotonic() + GRACE_SECONDS if soon else math.inf


def is_stopping() -> bool:
    """Whether the process is on its way out, so that no thread should wait for a store.

    Ctrl-C reaches only the main thread, which then joins the others. So they look for it there.
    """
    main = threading.main_thread()
    handled: Any = sys._current_exceptions().get(main.ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple until Python 3.12.
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return bool(error) or not main.is_alive() or time.monotonic() > _deadline


def started(call: Callable[[], T]) -> Future[T]:
    """Makes a call on a thread that can be left behind, since a client may block for minutes."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="longtail-store", daemon=True).start()
    except RuntimeError:  # No thread can start at exit.
        run()
    return future


def ends(call: Future[Any], seconds: float | None) -> bool:
    """Waits up to `seconds` for a `started` call, and returns whether it has ended."""
    return bool(wait([call], seconds).done)


def _pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and not is_stopping():
        time.sleep(_TICK_SECONDS)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
