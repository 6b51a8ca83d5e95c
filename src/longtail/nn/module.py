"""What all modules over tables share: torch's module methods, made to act on tables or refuse."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from longtail.device import limit_of, mirrors_in, require
from longtail.errors import CheckpointError, InvalidTypeError, StateError
from longtail.table import snapshot
from longtail.table.discovery import TableHolder, dense_only
from longtail.table.state import TableState, discard_gradients, state_of
from longtail.table.table import Table


def checked_table(owner: object, table: object) -> Table:
    if not isinstance(table, Table):
        raise InvalidTypeError(
            f"{type(owner).__name__} takes an lt.Table, such as lt.Table(16), not {table!r}"
        )
    if limit_of(table):
        require(f"the lt.storage.Device tier of {table}")
    return table


def _checked_device(tensor: torch.Tensor) -> torch.device | None:
    if not tensor.is_cuda:
        return None
    require("a lookup on the GPU")
    return tensor.device


class TableModule(torch.nn.Module, TableHolder):
    """A module whose tables appear in its state dict, each as a header and its columns."""

    _device: torch.device | None = None  # Where its lookups run; None for the host.

    def __init__(self) -> None:
        super().__init__()
        self._device = _checked_device(torch.empty(0))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards its tables' pending gradients too."""
        super().zero_grad(set_to_none)
        discard_gradients(_tables_in(self))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets its tables' `trainable` too."""
        super().requires_grad_(requires_grad)
        for table in _tables_in(self):
            table.trainable = requires_grad
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise StateError("DataParallel cannot copy tables to each GPU; use lt.distributed.shard")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows `to()`, `cuda()` and `cpu()`. Tables that leave a GPU free their memory there."""
        try:
            moved = fn(torch.zeros(1, device=self._device or "cpu"))
        except (AssertionError, RuntimeError) as error:
            if re.search("CUDA|NVIDIA", str(error)):
                require('moving a model to "cuda"', gpu=0)
            raise
        if moved.is_cpu and moved.is_shared():  # type: ignore[no-untyped-call]
            raise StateError(
                "share_memory() cannot share tables, so each process would train a copy of its "
                "own; train with threads or lt.distributed.shard, or call it on the dense layers"
            )
        if moved.device != (self._device or torch.device("cpu")):
            self._device = _checked_device(moved)
            for table in map(state_of, self._held_tables().values()):
                for mirror in mirrors_in({table, table.readable}):
                    if mirror.link.device != self._device:
                        mirror.release()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _prefixed_tables(self, prefix: str) -> Iterator[tuple[str, TableState]]:
        """Each distinct table, with the prefix of its entries."""
        if dense_only.get():
            return
        first: dict[Table, str] = {}
        for suffix, table in self._held_tables().items():
            first.setdefault(table, f"{prefix}tables.{suffix}." if suffix else f"{prefix}table.")
        yield from ((start, state_of(table)) for table, start in first.items())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for start, table in self._prefixed_tables(prefix):
            for name, array in snapshot.dump(table).items():
                destination[start + name] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, staged = dict(state_dict), []
        for start, table in self._prefixed_tables(prefix):
            names = [key.removeprefix(start) for key in rest if key.startswith(start)]
            arrays = {name: rest.pop(start + name) for name in names if "." not in name}
            if not arrays:
                missing_keys.append(start + "header")
            elif all(map(torch.is_tensor, arrays.values())):
                columns = {name: tensor.numpy(force=True) for name, tensor in arrays.items()}
                staged.append(snapshot.restore(table, columns))
            else:
                raise CheckpointError(f"the entries {start}* of a state dict must be tensors")
        snapshot.commit(staged)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _tables_in(module: torch.nn.Module) -> list[TableState]:
    holders = (one for one in module.modules() if isinstance(one, TableHolder))
    tables = (table for one in holders for table in one._held_tables().values())
    return list(map(state_of, dict.fromkeys(tables)))


def _refuse_averaging(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    """An AveragedModel copies a model once, and from then on follows only its parameters."""
    if isinstance(parent, AveragedModel) and child is not None:
        for table in (table for table in _tables_in(child) if table.trainable):
            raise StateError(
                f"AveragedModel cannot average {table}, and would keep its rows as they are now; "
                "average the dense layers alone, as in AveragedModel(model.head), or freeze the "
                "table first"
            )


register_module_module_registration_hook(_refuse_averaging)
