"""Every error and warning that Longtail raises on purpose."""

from longtail.urls import redacted

__all__ = [
    "CheckpointError",
    "InvalidTypeError",
    "InvalidValueError",
    "LongtailError",
    "LongtailWarning",
    "NonFiniteGradientError",
    "StateError",
    "StorageError",
]


class _Redacted(Exception):
    """An exception that masks any URL's password or signature in its message."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))


class LongtailError(_Redacted):
    """The base of all of Longtail's errors. The message names the cause and the way out."""


class InvalidValueError(LongtailError, ValueError):
    """An argument, a setting or a cell has a value that cannot be used."""


class InvalidTypeError(LongtailError, TypeError):
    """An argument has a type that cannot be used."""


class StateError(LongtailError, RuntimeError):
    """The call does not suit the object's present state, such as a closed table."""


class NonFiniteGradientError(LongtailError, FloatingPointError, ValueError):
    """A gradient held NaN or infinity. It was discarded, and no table changed."""


class CheckpointError(LongtailError, ValueError):
    """A checkpoint is missing, damaged, or does not fit the model."""


class StorageError(LongtailError, OSError):
    """A file could not be written or read, such as on a full disk."""


class LongtailWarning(_Redacted, UserWarning):
    """Something that is allowed, but probably not what was meant."""
