"""The arguments of a user's `forward`: what each carries, and how to make it for other rows."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from longtail.bundle.layout import Integers
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.nn.jagged import Jagged
from longtail.serving.feeding import exact_integers, lay_out_keys
from longtail.torch_internals import pytree

Role = Literal[
    "keys", "flat keys", "offsets", "weights", "lengths", "numbers", "all numbers", "jagged", "text"
]


@dataclass(eq=False)
class Argument:
    """An array among the arguments, or within a dict or tuple that is one.

    Attributes:
        shape: Of one row, for the roles that have rows.
        closed: Whether offsets end with the number of keys.
        digits: For numbers that are integers, the feature that reads their column as ids.
    """

    name: str
    example: Any
    role: Role | None = None
    feature: str = ""
    shape: tuple[int, ...] = ()
    padding: int | None = None
    closed: bool = False
    digits: str = ""

    @property
    def array(self) -> np.ndarray[Any, Any]:
        example = self.example
        return example.numpy(force=True) if torch.is_tensor(example) else np.asarray(example)

    @property
    def integers(self) -> Integers:
        """The tensor through which a network gets this argument, if it has `digits`."""
        limits = np.iinfo(self.array.dtype)
        low, high = int(limits.min), min(int(limits.max), 2**63 - 1)
        return Integers(
            feature=self.feature, digits=self.digits, shape=self.shape, low=low, high=high
        )

    def made_from(self, spec: FeatureSpec, columns: Mapping[str, Any], batch: Batch) -> Any:
        """Builds the argument's value for these rows."""
        if self.role == "text":
            return columns[self.name]
        if self.role == "jagged":
            return Jagged.from_batch(spec.keyed, batch)  # A collection picks its own features.
        return self.like_example(torch.from_numpy(np.array(self._values(spec, batch))))

    def like_example(self, values: torch.Tensor) -> torch.Tensor:
        """Casts values to the example's dtype, except keys, which keep their 64 bits."""
        wanted = torch.is_tensor(self.example) and self.role not in ("keys", "flat keys")
        return values.to(self.example.dtype) if wanted else values

    def _values(self, spec: FeatureSpec, batch: Batch) -> Any:
        if self.role == "all numbers":
            return batch.numbers
        if self.role == "numbers":
            values: Any = batch.numbers[:, spec.number_slices[self.feature]]
            if self.digits:
                bounds = batch.bounds(spec.keyed.index(self.digits))
                values = exact_integers(self.integers, values, batch.keys, bounds)
            return values.reshape(-1, *self.shape)
        position = spec.keyed.index(self.feature)
        keys, offsets, weights = batch.bag(position)
        if self.role == "keys":
            lay_out_keys(
                batch, position, out := np.full((len(batch), *self.shape), self.padding or 0)
            )
            return out
        if self.role == "weights" and self.shape:
            padded = np.zeros((len(batch), *self.shape), np.float32)
            padded[np.arange(self.shape[0]) < np.diff(offsets)[:, None]] = weights
            return padded
        starts = offsets if self.closed else offsets[:-1]
        others = {"flat keys": keys, "offsets": starts, "weights": weights}
        return others.get(str(self.role), np.diff(offsets).reshape(-1, *self.shape))


class Signature:
    """An example call, taken apart. Whatever is not an array stays as it is in every call."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        given = ((), example) if isinstance(example, Mapping) else (example, {})
        args, kwargs = given if isinstance(given[0], tuple) else ((example,), {})
        signature = inspect.signature(model.forward)
        try:
            self._bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidTypeError(
                f"example must be the arguments of forward{signature}, in a tuple or dict: {error}"
            ) from None
        paths, self._tree = pytree.tree_flatten_with_path(dict(self._bound.arguments), _is_array)
        leaves = [(path, _listed(leaf)) for path, leaf in paths]
        self._leaves = [
            Argument(_name(path), leaf) if _is_array(leaf) else leaf for path, leaf in leaves
        ]
        self.arguments = [leaf for leaf in self._leaves if isinstance(leaf, Argument)]
        for one in self.arguments:
            if torch.is_tensor(one.example) and one.example.layout != torch.strided:
                raise InvalidTypeError(f"{one.name!r} is sparse; export with flat keys and offsets")

    def call(self, model: nn.Module, value: Callable[[Argument], Any]) -> Any:
        leaves = [value(leaf) if isinstance(leaf, Argument) else leaf for leaf in self._leaves]
        named = pytree.tree_unflatten(leaves, self._tree)
        bound = inspect.BoundArguments(self._bound.signature, named)
        return model(*bound.args, **bound.kwargs)


class Withheld:
    """Stands for an argument that only lookups may use, as it has no row for each sample."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise InvalidValueError(
            f"forward computes with {self._name!r}, which a bundle gives to lookups alone; pass a "
            "list's lengths, or the list padded to (rows, length), as another argument"
        )

    __getitem__ = __len__ = __iter__ = __array__ = __add__ = __sub__ = __mul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        return next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()


def is_jagged(value: Any) -> bool:
    return isinstance(value, Jagged) or hasattr(value, "weights_or_none")


def _listed(value: Any) -> Any:
    """Converts a column of pandas, Polars or Arrow to a list, and leaves anything else alone."""
    convert = getattr(value, "to_list", None) or getattr(value, "to_pylist", None)
    return convert() if convert else value


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float | str | bytes | list | None)
    return isinstance(value, torch.Tensor | np.ndarray) or is_jagged(value)


def _name(path: Any) -> str:
    last = path[-1]
    if isinstance(last, pytree.SequenceKey):
        return f"{_name(path[:-1])}[{last.idx}]"
    return str(last.name if isinstance(last, pytree.GetAttrKey) else last.key)
