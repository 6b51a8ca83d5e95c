"""Records the lookups that a user's model makes on the example, and later stands in for them."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from longtail.errors import InvalidValueError
from longtail.exporting.signature import Argument, Signature, is_jagged
from longtail.nn.compact import CompactEmbedding
from longtail.nn.module import TableModule
from longtail.nn.pooling import Pooler


class Call(NamedTuple):
    """One call of a lookup module, with the arguments of `forward` that it was given."""

    module: TableModule
    keys: Argument
    offsets: Argument | None
    weights: Argument | None
    shape: tuple[int, ...]

    @property
    def pooler(self) -> Pooler:
        module: Any = self.module
        return Pooler(module.mode) if isinstance(module, CompactEmbedding) else module._pooler


@contextlib.contextmanager
def intercepting(model: nn.Module, instead: Callable[..., Tensor]) -> Iterator[None]:
    """Makes each lookup module call `instead(its path, itself, ...)` in place of its `forward`."""
    modules = [(path, one) for path, one in model.named_modules() if isinstance(one, TableModule)]
    try:
        for path, module in modules:
            vars(module)["forward"] = partial(instead, path, module)
        yield
    finally:
        for _, module in modules:
            vars(module).pop("forward", None)


def watch(model: nn.Module, signature: Signature) -> tuple[list[Call], Any]:
    """Runs the model on its example. Returns its lookups in order, and its output."""
    calls: list[Call] = []
    # Copies tell apart two arguments that are one object, and show a change made in place.
    given = {one: copied(one.example) for one in signature.arguments}

    def origin(path: str, what: str, value: Any) -> Argument:
        for argument, passed in given.items():
            if value is passed and (is_jagged(value) or _is_unchanged(argument, value)):
                return argument
        raise InvalidValueError(
            f"the {what} of {path or 'the model'!r} are computed inside forward, so a server could "
            "not make them from a request; pass them to it straight from an argument of forward. "
            "A feature can hash, cross or bucketize instead"
        )

    def note(path: str, module: TableModule, *args: Any, **kwargs: Any) -> Tensor:
        forward = type(module).forward
        _, keys, *_ = (
            bound := inspect.signature(forward).bind(module, *args, **kwargs)
        ).arguments.values()
        rest = {
            name: value for name, value in list(bound.arguments.items())[2:] if value is not None
        }
        offsets, weights = rest.pop("offsets", None), rest.pop("per_sample_weights", None)
        if rest:
            raise InvalidValueError(f"a bundle cannot hold the {min(rest)}= that {path!r} is given")
        found = [
            None if value is None else origin(path, what, value)
            for what, value in (("offsets", offsets), ("weights", weights))
        ]
        source = origin(path, "keys", keys)
        output: Tensor = forward(module, *args, **kwargs)
        calls.append(Call(module, source, found[0], found[1], tuple(output.shape)))
        return output

    with intercepting(model, note):
        return calls, signature.call(model, given.__getitem__)


def copied(example: Any) -> Any:
    """Copies an argument, since `forward` may change it in place."""
    if is_jagged(example):
        return example
    return example.detach().clone() if isinstance(example, Tensor) else copy.copy(example)


def _is_unchanged(argument: Argument, value: Any) -> bool:
    if isinstance(value, list):
        return bool(value == argument.example)
    return Argument("", value).array.tobytes() == argument.array.tobytes()
