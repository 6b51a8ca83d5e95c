"""Which instruction set and how many threads the core uses."""

import os
import sys

from longtail import _core
from longtail.errors import InvalidValueError


def threads() -> int:
    """torch's thread count where torch is loaded; else 0, which leaves it to OpenMP."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return int(count()) if count else 0


def _apply_override() -> None:
    name = os.environ.get("LONGTAIL_ISA")
    if name and not _core.select_isa(name.lower()):
        raise InvalidValueError(
            f"LONGTAIL_ISA is {name!r}, which this CPU cannot run; "
            f"unset it or choose from {', '.join(_core.available_isas())}"
        )


_apply_override()
