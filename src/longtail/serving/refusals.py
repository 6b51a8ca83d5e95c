"""Why a request is not answered, in the terms of HTTP and of gRPC."""

import logging
import reprlib
from typing import NamedTuple

from longtail.errors import InvalidTypeError, InvalidValueError, LongtailError, StorageError

log = logging.getLogger("longtail.serve")

_LONGEST_MESSAGE = 1000  # gRPC's trailers are small.
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _SHORT.maxlong = 100
_SHORT.maxlevel = 2

shown = _SHORT.repr
"""A client's value, short and on one line."""


class RefusedError(LongtailError):
    """The request may be well formed, but it gets this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Refusal(NamedTuple):
    status: int
    message: str


def refusal_for(error: Exception) -> Refusal:
    """A fault of the server's own is logged, and its details stay out of the answer."""
    if isinstance(error, LongtailError):
        error.__traceback__ = None  # A cycle through its frames would keep the request's body.
    if isinstance(error, RefusedError):
        return Refusal(error.status, str(error)[:_LONGEST_MESSAGE])
    if isinstance(error, InvalidValueError | InvalidTypeError):
        return Refusal(400, str(error)[:_LONGEST_MESSAGE])
    if isinstance(error, StorageError):
        log.error("%s", error)
        return Refusal(503, "the model's rows cannot be read just now; try again")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "the server failed; its log says why")
