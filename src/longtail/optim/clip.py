"""Gradient clipping over dense parameters and tables together."""

import math

import torch

from longtail import _core
from longtail.table.checks import number
from longtail.table.discovery import tables
from longtail.table.faults import explain


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> torch.Tensor:
    """Scales all the model's gradients so that their joint L2 norm is at most `max_norm`.

    A key's gradient counts once, summed over its occurrences. Those of ids that a filter will not
    admit count too. If the norm is not finite, the tables' next `step()` discards and raises.

    Returns:
        The norm before clipping.
    """
    limit = max_norm if max_norm == math.inf else number("max_norm", max_norm, at_least=0)
    held = [table for table in tables(model).values() if table.trainable]
    cores = [table._core for table in held]
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    try:
        squares = _core.squared_norms(cores, torch.get_num_threads())
        norm = math.sqrt(math.fsum([*squares, *map(_squared_norm, grads)]))
        factor = min(1.0, limit / (norm + 1e-6)) if math.isfinite(norm) else math.nan
        if factor != 1:
            _core.scale_gradients(cores, factor)
    except _core.Fault as fault:
        raise explain(fault, held) from None
    if factor < 1:
        for grad in grads:
            grad.mul_(factor)
    return torch.tensor(norm)


def _squared_norm(grad: torch.Tensor) -> float:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
