"""Gradient clipping over dense parameters and tables together."""

import math
from collections.abc import Sequence

import torch

from longtail import _core
from longtail.device import mirrors_in
from longtail.table.checks import number
from longtail.table.discovery import table_states
from longtail.table.runtime import explaining
from longtail.table.state import TableState, exchange_of
from longtail.torch_internals import foreach_mul_, foreach_norm, never_compiled


@never_compiled
@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> torch.Tensor:
    """Scales all the model's gradients so that their joint L2 norm is at most `max_norm`.

    A key's gradient counts once, summed over its occurrences. Those of ids that a filter will not
    admit count too. If the norm is not finite, the tables' next `step()` discards and raises.

    Returns:
        The norm before clipping.
    """
    limit = max_norm if max_norm == math.inf else number("max_norm", max_norm, at_least=0)
    held = [table for table in table_states(model).values() if table.trainable]
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    dense = math.fsum(_squared_norms([(grad, 1.0) for grad in grads]))
    if exchange := exchange_of(held):
        norm = exchange.clip(held, dense, limit)
    else:
        norm = joint_norm([dense, squared_norm(held)])
        scale(held, factor_for(norm, limit))
    if (factor := factor_for(norm, limit)) < 1 and grads:
        foreach_mul_(grads, factor)
    return torch.tensor(norm)


def squared_norm(held: Sequence[TableState]) -> float:
    """Returns the squared norm of the tables' pending gradients in this process."""
    on_devices = _squared_norms(_on_devices(held))  # First: it may move some to the host.
    with explaining(held):
        squares = _core.squared_norms([table.host for table in held], torch.get_num_threads())
    return math.fsum(squares + on_devices)


def joint_norm(squares: Sequence[float]) -> float:
    return math.sqrt(math.fsum(squares))


def factor_for(norm: float, limit: float) -> float:
    return min(1.0, limit / (norm + 1e-6)) if math.isfinite(norm) else math.nan


def scale(held: Sequence[TableState], factor: float) -> None:
    if factor == 1:
        return
    with explaining(held):
        _core.scale_gradients([table.host for table in held], factor)
    for mirror in mirrors_in(held):
        mirror.scale(factor)


def _on_devices(held: Sequence[TableState]) -> list[tuple[torch.Tensor, float]]:
    if not mirrors_in(held):
        return []
    from longtail.device.step import pending_sums

    return pending_sums(held)


def _squared_norms(scaled: list[tuple[torch.Tensor, float]]) -> list[float]:
    """Returns the squared norm of each tensor times its factor. It waits once for each GPU."""
    squares = []
    for device in {grad.device for grad, _ in scaled}:
        own = [(grad, factor) for grad, factor in scaled if grad.device == device]
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad, _ in own]
        norms = torch.stack(foreach_norm(values, 2, dtype=torch.float64)).tolist()
        squares += [(norm * factor) ** 2 for norm, (_, factor) in zip(norms, own, strict=True)]
    return squares
