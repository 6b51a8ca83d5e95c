"""A batch of bags for several features."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.data.batch import Batch
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.nn.inputs import as_offsets, as_weights, check_last_offset
from longtail.table.checks import is_tensor
from longtail.table.keys import KeyArray, KeysLike, keys
from longtail.torch_internals import never_compiled


class Jagged:
    """The bags of F features for B samples, feature after feature.

                 sample 0   sample 1
        "user"   [7]        [8]           values  = [7, 8, 1, 2, 3]
        "items"  [1, 2, 3]  []            offsets = [0, 1, 2, 5, 5]

    Args:
        features: F distinct names.
        values: (N,) ids, all bags end to end.
        offsets: (F * B + 1,) integers, rising from 0 to N.
        weights: (N,) numbers, or None. They receive a gradient.
    """

    @never_compiled
    def __init__(
        self, features: Iterable[str], values: KeysLike, offsets: Any, weights: Any = None
    ) -> None:
        if isinstance(features, str) or not isinstance(features, Iterable):
            raise InvalidTypeError(f"features must be a list of names, not {features!r}")
        self.features = tuple(features)
        if not self.features:
            raise InvalidValueError("a Jagged needs at least one feature")
        if len(set(self.features)) != len(self.features):
            repeated = Counter(self.features).most_common(1)[0][0]
            raise InvalidValueError(f"feature {repeated!r} is listed twice in a Jagged")
        self._values = keys(values)
        self._raw = None if is_tensor(values) or values is self._values else values
        if self._values.ndim != 1:
            raise InvalidValueError(f"values must be flat, not of shape {self._values.shape}")
        self._offsets = as_offsets(offsets)
        self.batch_size, extra = divmod(len(self._offsets) - 1, len(self.features))
        if extra:
            raise InvalidValueError(
                f"there are {len(self._offsets)} offsets, but {len(self.features)} features need "
                f"{len(self.features)} * batch size + 1"
            )
        check_last_offset(self._offsets, len(self._values))
        self.weights = as_weights("weights", weights, self._values.shape)
        self._distinct: _core.lookup.DistinctKeys | None = None
        self._encoded = False  # Whether features made the keys, from raw values.

    @property
    def values(self) -> KeyArray:
        """(N,) int64 keys."""
        self._distinct = None  # The caller may write to them.
        return self._values

    @property
    def offsets(self) -> NDArray[np.int64]:
        """(F * B + 1,) int64."""
        self._distinct = None
        return self._offsets

    @classmethod
    def from_batch(cls, features: Iterable[str], batch: Batch) -> "Jagged":
        """The bags of an encoded batch, whose keyed features are `features`."""
        jagged = cls(features, batch.keys, batch.offsets, batch.weights)
        jagged._distinct, jagged._encoded = batch.distinct, True
        return jagged

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_distinct": None}

    def __repr__(self) -> str:
        return f"Jagged({list(self.features)}, {self.batch_size} samples, {len(self._values)} keys)"


def as_jagged(batch: Any) -> Jagged:
    """Accepts TorchRec's KeyedJaggedTensor too, without importing TorchRec."""
    if isinstance(batch, Jagged):
        return batch
    if not all(hasattr(batch, name) for name in ("keys", "values", "offsets", "weights_or_none")):
        raise InvalidTypeError(
            f"the batch must be an lt.Jagged or a KeyedJaggedTensor, not {type(batch).__name__}"
        )
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        raise InvalidValueError("a KeyedJaggedTensor must have one batch size for all its features")
    return Jagged(batch.keys(), batch.values(), batch.offsets(), batch.weights_or_none())
