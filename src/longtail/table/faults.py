"""Words the core's refusals."""

from collections.abc import Sequence

from longtail import _core
from longtail.errors import (
    CheckpointError,
    InvalidValueError,
    LongtailError,
    NonFiniteGradientError,
    StateError,
)

_MESSAGES: dict[str, tuple[type[LongtailError], str]] = {
    "closed": (StateError, "{item} is closed and its rows are gone; make a new table"),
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
    "table_full": (
        StateError,
        "a table holds at most {bound:,} rows, and this call needs {value:,}; remove some rows",
    ),
}


def explain(fault: _core.Fault, items: Sequence[object] = ()) -> LongtailError:
    """The error to raise for `fault`. `items` describe the call's tables, in its order."""
    kind, item, index, value, bound = fault.args
    error, message = _MESSAGES[kind]
    subject = items[item] if item < len(items) else "the table"
    return error(message.format(item=subject, index=index, value=value, bound=bound))
