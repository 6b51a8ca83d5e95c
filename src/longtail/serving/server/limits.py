"""The server's fixed limits on its clients. docs/serving.md lists them."""

import resource
from contextlib import suppress

HEAD_BYTES = 32 << 10  # A request's line and headers.
HEAD_SECONDS = 5
BODY_SECONDS = 30  # To send a body, or to read an answer.
IDLE_SECONDS = 75  # Longer than load balancers keep a connection, so that they close it first.
_DESCRIPTORS = 65_536
_HTTP_CONNECTIONS = 4096  # More could take too much memory with their headers.


def connections() -> tuple[int, int]:
    """Counts how many may be open for HTTP and for gRPC. Some descriptors are left for bundles."""
    descriptors = _usable(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return min(descriptors // 2, _HTTP_CONNECTIONS), descriptors // 4


def ask_for_descriptors() -> None:
    """Raises the process's soft limit, which is often far below what it is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _usable(soft) < _usable(hard):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_usable(hard), hard))


def _usable(limit: int) -> int:
    return _DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, _DESCRIPTORS)
