"""What all modules over tables share: a state dict that holds the real rows."""

from collections.abc import Iterator
from typing import Any

import torch

from longtail.errors import CheckpointError, InvalidTypeError
from longtail.table import snapshot
from longtail.table.discovery import TableHolder, dense_only
from longtail.table.table import Table


def checked_table(owner: object, table: object) -> Table:
    if not isinstance(table, Table):
        raise InvalidTypeError(
            f"{type(owner).__name__} takes an lt.Table, such as lt.Table(16), not {table!r}"
        )
    return table


class TableModule(torch.nn.Module, TableHolder):
    """A module whose tables appear in its state dict, each as a header and its columns."""

    _device: torch.device | None = None  # Where its lookups run; None for the host.

    def _prefixed_tables(self, prefix: str) -> Iterator[tuple[str, Table]]:
        """Each distinct table, with the prefix of its entries."""
        if dense_only.get():
            return
        first: dict[Table, str] = {}
        for suffix, table in self._held_tables().items():
            first.setdefault(table, f"{prefix}tables.{suffix}." if suffix else f"{prefix}table.")
        yield from ((start, table) for table, start in first.items())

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
