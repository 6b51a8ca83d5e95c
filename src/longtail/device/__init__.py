"""Lookups on a GPU."""

from typing import Any

from longtail.errors import StateError


def pool(*arguments: Any) -> Any:
    """As the core's `lookup.pool`, for an output on a device."""
    raise StateError("lookups run only on the CPU")
