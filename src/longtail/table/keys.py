"""The one path from a raw value to a key. These rules reach users' disks and can never change."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table.checks import is_tensor
from longtail.table.runtime import explaining

KeyArray: TypeAlias = NDArray[np.int64]
KeysLike: TypeAlias = Any
"""A list, or a NumPy, Arrow or torch array, of integers or strings."""
_Cells: TypeAlias = tuple[KeyArray, NDArray[np.bool_] | None]

_TRUE, _FALSE = (np.int64(_core.boolean_key(value)) for value in (True, False))


class BadKeyError(InvalidValueError):
    """The value at `index` cannot be an id."""

    def __init__(self, index: int, value: object, reason: str) -> None:
        super().__init__(index, value, reason)
        self.index, self.value, self.reason = index, value, reason

    def __str__(self) -> str:
        return f"{self.value!r} at position {self.index} cannot be an id: {self.reason}"


def keys(values: KeysLike) -> KeyArray:
    """The int64 keys of `values`, in the same shape.

    An integer is its own key, and so is its text: `123`, `123.0` and `"123"` are one key. Other
    text is hashed. Fractions, nulls, NaN and empty strings are refused.
    """
    if is_tensor(values):
        values = _from_tensor(values)
    if type(values) is np.ndarray and values.dtype == np.int64:
        return values if values.flags.carray else np.require(values, requirements=["C", "A"])
    if isinstance(values, pa.Array | pa.ChunkedArray):
        shape, (flat, present) = (len(values),), keys_from_arrow(values)
    else:
        array = _as_numpy(values)
        shape, (flat, present) = array.shape, _from_numpy(array.ravel())
    if present is not None:
        raise InvalidValueError(
            f"the id at position {int(present.argmin())} is null, NaN or empty, which is no key; "
            "leave it out of its bag, or give it an id of its own"
        )
    return np.require(flat, requirements=["C", "A"]).reshape(shape)


def keys_from_arrow(array: Any) -> _Cells:
    """Returns the keys of a flat Arrow array, and which cells have one (None if all do)."""
    if isinstance(array, pa.ChunkedArray):
        return _from_chunks(array.chunks)
    kind, types = array.type, pa.types
    if array.null_count == len(array):
        return np.zeros(len(array), np.int64), _or_none(np.zeros(len(array), np.bool_))
    if types.is_dictionary(kind):
        return _from_dictionary(array)
    if types.is_string_view(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return keys_from_arrow(array.cast(pa.large_binary()))
    if types.is_decimal(kind):
        return _from_objects(array.to_pylist())
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        flat, present = _from_text(array)
    elif types.is_floating(kind):
        return _from_floats(array.to_numpy(zero_copy_only=False))
    elif types.is_integer(kind) or types.is_boolean(kind):
        filled = array.fill_null(pa.scalar(0).cast(kind)) if array.null_count else array
        flat, present = _from_numpy(filled.to_numpy(zero_copy_only=False))
    else:
        raise InvalidTypeError(f"ids must be integers or strings, not Arrow's {kind}")
    return flat, _without_nulls(array, present)


def bucket_of(keys: KeyArray, buckets: int) -> KeyArray:
    """Hashes flat keys to the rows that they share: the SplitMix64 finaliser, modulo `buckets`."""
    return _row_keys(keys, True, 1, buckets)


def quotient_and_remainder(keys: KeyArray, buckets: Sequence[int]) -> tuple[KeyArray, KeyArray]:
    """Returns the rows `key // R % Q` and `key % R` of flat unsigned keys, given (Q, R)."""
    quotients, remainders = buckets
    return _row_keys(keys, False, remainders, quotients), _row_keys(keys, False, 1, remainders)


def _row_keys(keys: KeyArray, mixed: bool, divisor: int, modulus: int) -> KeyArray:
    rows = np.empty(len(keys), np.int64)
    _core.row_keys(keys, mixed, divisor, modulus, rows)
    return rows


def texts_of(values: Any) -> list[Any] | None:
    """Lists the raw ids, flat, unless their type cannot hold text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return None if pa.types.is_primitive(values.type) else list(values.to_pylist())
    if is_tensor(values) or getattr(getattr(values, "dtype", None), "kind", "O") in "iufb":
        return None
    if isinstance(values, Iterator):
        raise InvalidTypeError("with keep_strings, pass ids as a list or an array, not an iterator")
    listed = (
        values
        if isinstance(values, str | bytes) or not isinstance(values, Iterable)
        else list(values)
    )
    return list(np.array(listed, dtype=object).ravel())


class Strings:
    """Keeps the text behind hashed keys, for a table with `keep_strings`."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def remember(self, keys: KeyArray, texts: Any) -> None:
        """Notes each key's text. Cells that are not text are passed over."""
        for key, text in zip(keys.ravel().tolist(), texts, strict=True):
            if isinstance(text, str):
                self._texts.setdefault(key, str(text))
            elif isinstance(text, bytes):
                self._texts.setdefault(key, text.decode(errors="backslashreplace"))

    def keys(self) -> KeyArray:
        return np.fromiter(self._texts, np.int64, len(self._texts))

    def of(self, keys: KeyArray) -> NDArray[np.object_]:
        """Returns each key's text, or None for one that came as a number."""
        return np.array(list(map(self._texts.get, keys.tolist())), dtype=object)

    def sweep(self, core: _core.Table) -> None:
        """Drops the texts of keys that are gone, once those are half of all.

        Call it only when no gradient is pending: that may be about to bring a key in.
        """
        if len(self._texts) <= 2 * (core.size() + core.size(True)) + 1024:
            return
        keys = self.keys()
        held, counted = np.empty(len(keys), np.bool_), np.empty(len(keys), np.bool_)
        core.read(keys, found=held)
        core.read(keys, found=counted, pending=True)
        self._texts = {key: self._texts[key] for key in keys[held | counted].tolist()}


def _from_tensor(tensor: Any) -> NDArray[Any]:
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type; it holds 8 bits.
        flat, _ = _from_floats(floats := tensor.float().numpy(force=True).ravel(), exact_bits=8)
        return np.where(np.isnan(floats), np.nan, flat).reshape(tuple(tensor.shape))
    try:
        array: NDArray[Any] = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InvalidTypeError(f"this tensor cannot hold ids: {error}") from None
    return array


def _as_numpy(values: Any) -> NDArray[Any]:
    if isinstance(values, Mapping) or hasattr(type(values), "columns"):  # They iterate over names.
        raise InvalidTypeError(
            f"ids must be a list or an array, not a {type(values).__name__}; pass one column, as "
            'in data["user"]'
        )
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), None, values.data.astype(object))  # type: ignore[call-overload,no-any-return]
    if isinstance(getattr(values, "dtype", None), np.dtype):
        return np.asarray(values)
    if hasattr(values, "__arrow_c_stream__") and hasattr(values, "dtype"):
        # A pandas or Polars column: through NumPy, one null would turn its integers into floats.
        return np.array(pa.chunked_array(values).to_pylist(), dtype=object)
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | list | tuple):
        values = list(values)
    # NumPy's own guess would round [1, 2**63] to floats and turn [1.5, "a"] into text.
    if isinstance(values, list) and set(map(type, values)) <= {int}:
        try:
            return np.array(values, dtype=np.int64)
        except OverflowError:
            pass
    try:
        return np.array(values, dtype=object)
    except ValueError:
        raise InvalidValueError("ids are ragged; pass them flat, with offsets") from None


def _from_numpy(array: NDArray[Any]) -> _Cells:
    kind = array.dtype.kind
    if kind in "iu":
        return array.astype(np.int64, copy=False), None
    if kind == "b":
        return np.where(array, _TRUE, _FALSE), None
    if kind == "f":
        return _from_floats(array)
    if kind in "OSUT":
        return _from_objects(array.tolist())
    raise InvalidTypeError(f"ids must be integers or strings, not {array.dtype}")


def _from_floats(array: NDArray[Any], exact_bits: int | None = None) -> _Cells:
    bits = exact_bits or min(np.finfo(array.dtype).nmant + 1, 63)
    data = np.ascontiguousarray(array, np.promote_types(array.dtype, np.float32)).view(np.uint8)
    flat, present = np.empty(len(array), np.int64), np.empty(len(array), np.bool_)
    if (index := _core.float_keys(data, 2.0**bits, flat, present)) is not None:
        value = float(array[index])
        reason = (
            f"this float type holds integers exactly only below 2^{bits}; pass integers or text"
            if abs(value) >= 2.0**bits
            else "it is not a whole number; pass it as text if it really is an id"
        )
        raise BadKeyError(index, value, reason)
    return flat, _or_none(present)


def _from_objects(values: list[Any]) -> _Cells:
    if not set(map(type, values)) <= {str}:
        values = [_as_text(index, value) for index, value in enumerate(values)]
    try:
        return keys_from_arrow(pa.array(values, pa.large_binary()))
    except UnicodeEncodeError as error:
        index = values.index(error.object)
        raise BadKeyError(index, error.object, "it is not valid Unicode") from None


def _as_text(index: int, value: Any) -> str | bytes | None:
    """Returns a text that has the same key as `value`."""
    if is_tensor(value) and value.ndim == 0:
        value = _from_tensor(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, bool | np.bool_):
        return str(_TRUE if value else _FALSE)
    if isinstance(value, float | np.floating):
        try:
            flat, present = _from_floats(np.array([value]))
        except BadKeyError as error:
            raise BadKeyError(index, error.value, error.reason) from None
        return str(flat[0]) if present is None else None
    if isinstance(value, Decimal) and (not value.is_finite() or value != int(value)):
        raise BadKeyError(index, value, "it is not a whole number")
    if isinstance(value, numbers.Integral | Decimal):
        return str(int(value))  # Past 64 bits it is hashed, as it would be in a text file.
    hint = "; pass ragged ids flat, with offsets" if isinstance(value, Iterable) else ""
    raise InvalidTypeError(
        f"ids must be integers or strings, but position {index} has {type(value).__name__}{hint}"
    )


def _from_text(array: Any) -> _Cells:
    _, offsets, data = array.buffers()
    wide = array.type in (pa.large_string(), pa.large_binary())
    bounds = np.frombuffer(offsets, np.int64 if wide else np.int32, array.offset + len(array) + 1)
    flat, present = np.empty(len(array), np.int64), np.empty(len(array), np.bool_)
    text = np.frombuffer(data or b"", np.uint8)
    with explaining():
        empty = _core.text_keys(np.require(bounds[array.offset :], None, "A"), text, flat, present)
    return flat, present if empty else None


def _from_dictionary(array: Any) -> _Cells:
    if len(array.dictionary) > len(array) or pa.types.is_floating(array.type.value_type):
        return keys_from_arrow(array.dictionary_decode())  # Unused entries must not be refused.
    flat, present = keys_from_arrow(array.dictionary)
    indices = array.indices.fill_null(0).to_numpy()
    return flat[indices], _without_nulls(array, None if present is None else present[indices])


def _without_nulls(array: Any, present: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
    if array.null_count:
        valid: NDArray[np.bool_] = array.is_valid().to_numpy(zero_copy_only=False)
        present = valid if present is None else present & valid
    return None if present is None else _or_none(present)


def _or_none(present: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    return None if present.all() else present


def _from_chunks(chunks: list[Any]) -> _Cells:
    parts: list[_Cells] = []
    for chunk in chunks:
        try:
            parts.append(keys_from_arrow(chunk))
        except BadKeyError as error:
            before = sum(len(part) for part, _ in parts)
            raise BadKeyError(before + error.index, error.value, error.reason) from None
    if len(parts) == 1:
        return parts[0]
    flat = np.concatenate([np.empty(0, np.int64), *(part for part, _ in parts)])
    if all(present is None for _, present in parts):
        return flat, None
    masks = [np.ones(len(part), np.bool_) if mask is None else mask for part, mask in parts]
    return flat, np.concatenate(masks)
