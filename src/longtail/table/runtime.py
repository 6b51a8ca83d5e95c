"""Governs calls into the core: their instruction set, their threads and the errors they raise."""

import os
import sys
from collections.abc import Sequence

from longtail import _core
from longtail.errors import (
    CheckpointError,
    InvalidValueError,
    LongtailError,
    NonFiniteGradientError,
    StateError,
    StorageError,
)

_MESSAGES: dict[str, tuple[type[LongtailError], str]] = {
    "closed": (StateError, "{item} is closed and its rows are gone; make a new table"),
    "emptied": (
        StateError,
        "{item} was emptied for a load that has not finished; load again, or call its clear() to "
        "start with no rows",
    ),
    "not_finite": (
        NonFiniteGradientError,
        "the gradient of {item} is NaN, infinite or too large to square; this optimizer's "
        "gradients were discarded and none of its tables changed. Check the inputs and the loss, "
        "or lower the learning rate",
    ),
    "norm_not_finite": (
        NonFiniteGradientError,
        "clip_grad_norm_ met a NaN or infinite gradient outside {item}, so could not clip it; this "
        "optimizer's gradients were discarded and none of its tables changed",
    ),
    "sum_out_of_range": (
        InvalidValueError,
        "adding to key {value} of {item} would pass what its dtype can hold; nothing was added",
    ),
    "repeated_key": (CheckpointError, "the saved rows of {item} have a key twice"),
    "offset_falls": (
        InvalidValueError,
        "offsets[{index}] is {value}, below {bound}; offsets must start at 0 and never fall",
    ),
    "offset_past_end": (
        InvalidValueError,
        "offsets[{index}] is {value}, but there are only {bound} keys; offsets must not pass that",
    ),
    "string_offsets": (
        InvalidValueError,
        "string {index} of an Arrow array ends at byte {value} of {bound}; the array is corrupt",
    ),
    "batch_size": (
        InvalidValueError,
        "one call takes at most {bound:,} keys or bags, not {value:,}; split the batch",
    ),
    "tiers_full": (
        StorageError,
        "the storage of {item} holds {bound:,} rows of {index:,} bytes, and this call needs "
        "{value:,}; nothing was changed. Raise the limit, add lt.storage.Disk below it, or bound "
        "the table with lt.evict.Capacity",
    ),
    "no_room": (
        StorageError,
        "cannot make room for the rows of {item} in {where}: {reason}; the table is unchanged. "
        "Free some space there, and try again",
    ),
    "io_failed": (
        StorageError,
        "the rows of {item} in {where} could not be read or written intact: {reason}. The table "
        "can no longer be used or saved; load its last checkpoint",
    ),
    "forked": (
        StateError,
        "{item} keeps rows in a file that belongs to the process that made it, so a forked process "
        "cannot use it; do the lookups in the parent",
    ),
    "numa_refused": (StorageError, "{item} cannot take memory from NUMA node {index}: {reason}"),
    "bad_message": (
        StateError,
        "a message between shards does not fit the tables here; run the same model and the same "
        "Longtail in every process",
    ),
    "table_full": (
        StateError,
        "a table holds at most {bound:,} rows, and this call needs {value:,}; remove some rows",
    ),
}


class explaining:
    """Turns a refusal by the core, within the block, into one of Longtail's errors.

    Every lookup enters it, and a class is several times as quick to enter as a generator.

    Args:
        items: What to call the tables in the message, in the order in which the core got them.
    """

    def __init__(self, items: Sequence[object] = ()) -> None:
        self._items = items

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind and isinstance(error, _core.Fault):
            raise _error_for(error, self._items) from None


def _error_for(fault: _core.Fault, items: Sequence[object]) -> LongtailError:
    kind, item, index, value, bound, where = fault.args
    error, message = _MESSAGES[kind]
    subject = items[item] if item < len(items) else "the table"
    facts = {"item": subject, "index": index, "value": value, "bound": bound}
    if "{reason}" not in message:
        return error(message.format(**facts))
    failure = StorageError(
        message.format(**facts, where=os.fsdecode(where), reason=os.strerror(value))
    )
    failure.errno = value
    return failure


def threads() -> int:
    """Returns torch's thread count where torch is loaded; else 0, which leaves it to OpenMP."""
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
