"""The bridge between autograd and the core's pooled lookup."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail import _core
from longtail.data.batch import Batch
from longtail.device import pool as device_pool
from longtail.errors import InvalidValueError, LongtailWarning, StateError
from longtail.table import checks
from longtail.table.keys import KeyArray, KeysLike, keys, texts_of
from longtail.table.remote import Wanted, fetched
from longtail.table.runtime import explaining
from longtail.table.state import TableState, exchange_of, state_of
from longtail.table.table import Table
from longtail.torch_internals import is_jit_tracing, never_compiled

Strings: TypeAlias = tuple[KeyArray, list[Any]]

_CPU = torch.device("cpu")  # Parsing the name would add to every lookup.
_MODES = dict(_core.lookup.Mode.__members__)

# A table is no tensor, so this leaf stands in for it and gives backward a reason to come.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


@dataclass(frozen=True)
class Pooler:
    """How the rows of a bag become one vector. `mode` may give one for each table."""

    mode: str | tuple[str, ...] = "sum"
    max_norm: float | None = None
    padding: int | None = None

    @classmethod
    def checked(cls, mode: str, max_norm: float | None, padding_key: object) -> "Pooler":
        if max_norm is not None:
            max_norm = checks.number("max_norm", max_norm, above=0)
        return cls(checked_mode(mode), max_norm, one_key("padding_key", padding_key))

    def __call__(
        self,
        tables: Sequence[Table],
        features: Sequence[int],
        values: KeyArray,
        offsets: NDArray[np.int64] | None,
        weights: Tensor | None,
        shape: tuple[int, ...],
        training: bool,
        strings: Strings | None = None,
        device: torch.device | None = None,
        distinct: _core.lookup.DistinctKeys | None = None,
    ) -> Tensor:
        """Pools feature `features[i]` of a feature-major batch in `tables[i]`, side by side.

        Args:
            offsets: F * B + 1 of them, or None where each bag is one key.
            shape: The result's: B bags in any arrangement, then the tables' total width.
            strings: Keys and their raw ids, for the tables that keep them.
            device: Where the lookups run, if not on the host.
            distinct: The keys without their duplicates, if that was worked out ahead.
        """
        if weights is not None and self.mode == "max":
            raise InvalidValueError("mode 'max' takes no weights; drop them or use another mode")
        if is_jit_tracing():
            raise StateError(
                "torch.jit.trace cannot record a lookup in a table; trace only the dense part of "
                "the model, or use torch.compile"
            )
        read = states = list(map(state_of, tables))
        if exchange_of(states):
            bags = math.prod(shape[:-1])
            with fetched(tables, lambda: _wanted(tables, features, values, offsets, bags)):
                read = [state.readable for state in states]
        record = torch.is_grad_enabled()
        weight_grads = record and weights is not None and weights.requires_grad
        out = torch.empty(shape, dtype=torch.float32, device=device or _CPU)
        pool: Any = _core.lookup.pool if device is None else device_pool
        with explaining(tables):
            pooling = pool(
                [state.synced() for state in read] if device is None else read,
                features,
                values,
                offsets,
                None if weights is None else weights.numpy(force=True),
                (out if device else out.numpy()).reshape(-1, shape[-1]),
                self._modes(len(tables)),
                self.max_norm,
                self.padding,
                training,
                weight_grads,
                torch.get_num_threads(),
                distinct,
            )
        # Two nodes, so that asking for the weights' gradient alone leaves the tables untouched.
        if record and any(state.trainable for state in states):
            out = _TableGradient.apply(out, _ANCHOR, pooling, states)  # type: ignore[no-untyped-call]
            if strings:
                out.register_hook(lambda _: _remember(states, *strings))
        if weight_grads:
            out = _WeightGradient.apply(out, weights, pooling)  # type: ignore[no-untyped-call]
        return out

    def _modes(self, tables: int) -> list[_core.lookup.Mode]:
        if isinstance(self.mode, str):
            return [_MODES[self.mode]] * tables
        return [_MODES[mode] for mode in self.mode]


def distinct_bags(
    batch: Batch, features: Sequence[int], modes: Sequence[str]
) -> _core.lookup.DistinctBags:
    """Finds the distinct bags of some of a batch's features."""
    ids = batch.keys, batch.offsets, batch.weights, len(batch), batch.distinct
    with explaining():
        return _core.lookup.DistinctBags(
            features, [_MODES[mode] for mode in modes], *ids, torch.get_num_threads()
        )


def pool_distinct(
    tables: Sequence[Table], bags: _core.lookup.DistinctBags, training: bool
) -> Tensor:
    """Pools field i's bags in table i, on the host, as (bags, dim). Call it within `fetched`."""
    states = list(map(state_of, tables))
    out, cores = torch.empty(bags.size, states[0].dim), [one.readable.synced() for one in states]
    with explaining(states):
        pooling = _core.lookup.pool_distinct(
            cores, bags, out.numpy(), training, torch.get_num_threads()
        )
    if torch.is_grad_enabled() and any(state.trainable for state in states):
        out = _TableGradient.apply(out, _ANCHOR, pooling, states)  # type: ignore[no-untyped-call]
    return out


def checked_mode(mode: str) -> str:
    if mode not in list(_MODES):
        raise InvalidValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return mode


def one_key(name: str, value: object) -> int | None:
    """Returns the key of an argument that is one id or None."""
    if value is None:
        return None
    if (found := keys([value])).size != 1:
        raise InvalidValueError(f"{name} must be one id, not {value!r}")
    return int(found.item())


def strings_for(tables: Iterable[Table], values: KeyArray, raw: KeysLike) -> Strings | None:
    """Pairs the keys with their raw ids, if training may show them to a table that keeps those."""
    if raw is None or not torch.is_grad_enabled():
        return None
    texts = texts_of(raw) if any(state_of(table).strings for table in tables) else None
    return None if texts is None else (values.flatten(), texts)


def _wanted(
    tables: Sequence[Table],
    features: Sequence[int],
    values: KeyArray,
    offsets: NDArray[np.int64] | None,
    bags: int,
) -> Wanted:
    for table, feature in zip(tables, features, strict=True):
        first, end = feature * bags, (feature + 1) * bags
        yield table, values[first:end] if offsets is None else values[offsets[first] : offsets[end]]


def _remember(tables: Sequence[TableState], values: KeyArray, texts: list[Any]) -> None:
    for table in set(tables):
        if table.trainable:
            table.readable.remember_texts(values, texts)


def _as_rows(grad: Tensor, pooling: object) -> NDArray[np.float32] | Tensor:
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    rows = grad if grad.ndim == 2 else grad.reshape(-1, grad.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows.numpy(force=True) if isinstance(pooling, _core.lookup.Pooling) else rows


class _TableGradient(torch.autograd.Function):
    """Leaves the output as it is, and on the way back adds to the tables' pending gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        anchor: Tensor,
        pooling: _core.lookup.Pooling,
        tables: Sequence[TableState],
    ) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(anchor)
        ctx.pooling, ctx.tables = pooling, tables
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        _ = ctx.saved_tensors  # Raises on a second backward without retain_graph, as torch does.
        tables: Sequence[TableState] = ctx.tables
        for table in tables:
            if table.optimizer() is None:
                _warn_of_no_optimizer(table)
        trainable = [bool(table.trainable) for table in tables]
        with explaining(tables):
            ctx.pooling.backward(_as_rows(grad, ctx.pooling), trainable, torch.get_num_threads())
        return None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """Leaves the output as it is, and on the way back gives the weights their gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, weights: Tensor, pooling: _core.lookup.Pooling) -> Tensor:
        ctx.mark_dirty(out)
        ctx.pooling, ctx.size = pooling, weights.numel()
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    @never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        result = np.empty(ctx.size, np.float32)
        ctx.pooling.weight_backward(_as_rows(grad, ctx.pooling), result, torch.get_num_threads())
        return grad, torch.from_numpy(result), None


def _warn_of_no_optimizer(table: TableState) -> None:
    if table.trainable and not table.warned_of_no_optimizer:
        table.warned_of_no_optimizer = True
        warnings.warn(
            f"{table} is gathering gradients, but has no optimizer and will not learn. Tables are "
            "not in model.parameters(): use lt.optim.Adagrad(lt.tables(model)), or freeze this one "
            "with table.trainable = False",
            LongtailWarning,
            stacklevel=2,
        )
