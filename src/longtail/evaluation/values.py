"""Turns encoded features back into values, where the raw cells are not at hand."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.cells import as_text
from longtail.data.chunk import Chunk
from longtail.data.features import MISSING_BUCKET, FeatureSpec, Id, IdList, Number, column_of
from longtail.table.keys import keys

Texts = Mapping[int, str]
"""Ids as the data wrote them, by their keys."""

_BOOLEANS = dict(zip(keys(["true", "false"]).tolist(), ("true", "false"), strict=True))
_ROUNDING = 1e-5  # Of a scaled number in float32. Anything less was a zero.
_LARGEST_PLAIN = 10**13  # An integer is its own key. One text in a million hashes to less.


def features_by_column(spec: FeatureSpec) -> dict[str, str]:
    """Names, for each column whose values can be told from a batch, the feature that tells them."""
    found: dict[str, str] = {}
    for name, one in spec.features.items():
        if isinstance(one, Id | IdList | Number):
            found.setdefault(column_of(name, one), name)
    return found


def first_keys(spec: FeatureSpec, name: str, batch: Batch, empty: int) -> Ints:
    """Gives each row's first key of a feature, or `empty`."""
    own, offsets, _ = batch.bag(spec.keyed.index(name))
    return np.append(own, empty)[np.where(np.diff(offsets), offsets[:-1], -1)]


def quantities(spec: FeatureSpec, name: str, batch: Batch) -> Doubles:
    """Gives a number's values to five digits, or NaN. One beyond its limits is a bucket's edge."""
    feature, values = spec.features[name], np.full(len(batch), -np.inf)
    assert isinstance(feature, Number)
    if feature.normalize:
        scaled = batch.numbers[:, spec.number_slices[name].start].astype(np.float64)
        logs = scaled * (feature.std or 1) + (feature.mean or 0)
        values = np.where(np.abs(logs) < _ROUNDING, 0, np.sign(logs) * np.expm1(np.abs(logs)))
        values *= feature.unit
        missing = scaled == 0
    if feature.bucketize:
        buckets = first_keys(spec, name, batch, int(feature.usual))
        edges = np.array([-np.inf, *(feature.boundaries or ()), np.inf])
        values, missing = values.clip(edges[buckets], edges[buckets + 1]), buckets == MISSING_BUCKET
    return np.where(missing, np.nan, values)


def number_text(value: float) -> str:
    return f"{float(f'{value:.5g}') + 0:.15g}"


def id_text(key: int, texts: Texts) -> str | None:
    """Gives an id as it was written, or None if only its hash is known."""
    return texts.get(key) or _BOOLEANS.get(key) or (str(key) if abs(key) < _LARGEST_PLAIN else None)


def empty_text(feature: Id | IdList | Number, texts: Texts) -> str | None:
    """Words the value of a row that has no key: None, unless a usual id has none either."""
    if not isinstance(feature, Id) or feature.usual is False:
        return None
    return f"{id_text(feature.usual, texts) or 'usual'} or missing"


def as_cells(spec: FeatureSpec, name: str, batch: Batch, texts: Texts, mark: str = ".") -> pa.Array:
    """Gives a feature's values as text. An id whose text is unknown is `#` and its hash."""
    feature = spec.features[name]
    assert isinstance(feature, Id | IdList | Number)
    if isinstance(feature, Number):
        distinct, which = np.unique(quantities(spec, name, batch), return_inverse=True)
        words = [
            None if np.isnan(value) else number_text(value).replace(".", mark) for value in distinct
        ]
        return pa.array(words, pa.large_string()).take(which)
    own, offsets, _ = batch.bag(spec.keyed.index(name))
    distinct, which = np.unique(own, return_inverse=True)
    words = [id_text(key, texts) or f"#{key % 2**64:016x}" for key in distinct.tolist()]
    lists = pa.LargeListArray.from_arrays(offsets, pa.array(words, pa.large_string()).take(which))
    return pc.if_else(np.diff(offsets) > 0, as_text(lists), empty_text(feature, texts))


def texts_in(chunks: Iterable[Chunk], name: str, feature: Id | IdList) -> Texts:
    """Reads the ids of a feature in some raw rows."""
    plain = {"usual": False} if isinstance(feature, Id) else {"aligned": False, "weights": None}
    spec, found = FeatureSpec(features={name: feature.model_copy(update=plain)}), {}
    for batch in (spec.encode_good(chunk, (), [name]).batch for chunk in chunks):
        assert batch.texts is not None
        distinct, firsts = np.unique(batch.keys, return_index=True)
        for key, text in zip(distinct.tolist(), batch.texts.take(firsts).to_pylist(), strict=True):
            found[key] = text.decode(errors="replace") if text else _BOOLEANS.get(key, str(key))
    return found
