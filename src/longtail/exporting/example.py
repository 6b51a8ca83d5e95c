"""The raw rows that a user's example stands for."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from longtail.data.features import FeatureSpec, Id, IdList, Vector, column_of
from longtail.exporting.signature import Argument
from longtail.nn.jagged import as_jagged


def raw_columns(spec: FeatureSpec, arguments: Sequence[Argument]) -> dict[str, Any] | None:
    """None if they cannot be told from it, as from a number that is normalised already."""
    by_role = {(one.feature, one.role): one for one in arguments}
    columns: dict[str, Any] = {}
    for argument in (one for one in arguments if one.role not in ("offsets", "weights", "lengths")):
        if argument.role == "jagged":
            cells = _bags_of(argument.example)
        else:
            cells = {argument.name: _cells(argument, by_role)}
        for name in cells.keys() & spec.features.keys():
            feature = spec.features[name]
            if cells[name] is None or not isinstance(feature, Id | IdList | Vector):
                return None
            if isinstance(feature, IdList) and argument.role != "text":
                longest = max(
                    (len(cell) for cell in cells[name] if isinstance(cell, list)), default=0
                )
                if feature.weighted or longest > (feature.max_length or longest):
                    return None
            bagged = argument.role == "jagged" and isinstance(feature, Id)
            if bagged and any(len(bag) > 1 for bag in cells[name]):
                return None
            lone = [bag[0] if bag else None for bag in cells[name]] if bagged else cells[name]
            columns[column_of(name, feature)] = lone
    return columns if columns.keys() >= set(spec.columns) else None


def _cells(argument: Argument, by_role: dict[Any, Argument]) -> list[Any] | None:
    if isinstance(argument.example, list):
        values: list[Any] = argument.example
    else:
        values = argument.array.tolist()
    if offsets := by_role.get((argument.name, "offsets")):
        bounds = offsets.array.tolist() + ([] if offsets.closed else [len(values)])
        return [values[start:end] for start, end in pairwise(bounds)]
    if argument.role == "text" or not argument.shape:
        return values
    if argument.shape != argument.array.shape[1:]:
        return None
    if argument.shape == (1,) or argument.role == "numbers":
        flat = argument.array.reshape(len(values), -1)
        return list(flat[:, 0].tolist() if flat.shape[1] == 1 else flat.tolist())
    if lengths := by_role.get((argument.name, "lengths")):
        counts = lengths.array.ravel().tolist()
        padded = all(
            set(row[n:]) <= {argument.padding or 0} for row, n in zip(values, counts, strict=True)
        )
        return [row[:n] for row, n in zip(values, counts, strict=True)] if padded else None
    return values


def _bags_of(batch: Any) -> dict[str, Any]:
    jagged = as_jagged(batch)
    bags = [jagged.values[start:end].tolist() for start, end in pairwise(jagged.offsets.tolist())]
    size = jagged.batch_size
    return {name: bags[i * size : (i + 1) * size] for i, name in enumerate(jagged.features)}
