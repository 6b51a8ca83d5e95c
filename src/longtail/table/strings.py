"""The text behind hashed keys, for tables with `keep_strings`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail import _core
from longtail.errors import InvalidTypeError
from longtail.table.checks import is_tensor
from longtail.table.keys import KeyArray


def texts_of(values: Any) -> list[Any] | None:
    """The raw ids, flat, unless their type cannot hold text."""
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
    """Texts by key. Those of keys that are gone are swept out once they are half of all."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def remember(self, keys: KeyArray, texts: Any) -> None:
        """Cells that are not text are passed over."""
        for key, text in zip(keys.ravel().tolist(), texts, strict=True):
            if isinstance(text, str):
                self._texts.setdefault(key, str(text))
            elif isinstance(text, bytes):
                self._texts.setdefault(key, text.decode(errors="backslashreplace"))

    def keys(self) -> KeyArray:
        return np.fromiter(self._texts, np.int64, len(self._texts))

    def of(self, keys: KeyArray) -> NDArray[np.object_]:
        """None for a key that came as a number."""
        return np.array(list(map(self._texts.get, keys.tolist())), dtype=object)

    def sweep(self, core: _core.Table) -> None:
        """Call it only when no gradient is pending: that may be about to bring a key in."""
        if len(self._texts) <= 2 * (core.size() + core.size(True)) + 1024:
            return
        keys = self.keys()
        held, counted = np.empty(len(keys), np.bool_), np.empty(len(keys), np.bool_)
        core.read(keys, found=held)
        core.read(keys, found=counted, pending=True)
        self._texts = {key: self._texts[key] for key in keys[held | counted].tolist()}
