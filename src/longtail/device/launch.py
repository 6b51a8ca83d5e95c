"""Starts the kernels: the size of their tiles and grids, and which of them a call needs."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longtail._core.device import FIELDS, JOB_SIZE, RULES, most_tiles
from longtail.device.kernels import backward, forward, job, step
from longtail.device.mirror import Sums

Jobs: TypeAlias = NDArray[np.int64]
"""The host's copy of some jobs, a row each."""

# No result depends on these.
TILES: dict[str, dict[str, int]] = {
    "exchange": {"ROWS": 8},
    "gather": {"ROWS": 8},
    "deal": {"ROWS": 8},
    "pool": {"ROWS": 4, "UNROLL": 4},
    "pool_max": {"ROWS": 4},
    "carry": {"ROWS": 8},
    "reduce": {"ROWS": 2, "UNROLL": 32},
    "dots": {"ROWS": 4},
    "update": {"ROWS": 8},
    "shrink": {"ROWS": 8},
}
_WHOLE_ROWS = {"exchange", "dots", "update"}  # These loop over the columns.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "num_warps": 1}
_COMPILED: dict[tuple[Any, ...], Any] = {}


def column(jobs: Jobs, field: str) -> NDArray[np.int64]:
    return jobs[:, FIELDS[field]]


def any_has(jobs: Jobs, field: str) -> bool:
    return most_tiles(jobs, FIELDS[field], 1, 0) > 0


def _run(kernel: Any, jobs: Jobs, field: str, *arguments: Any, **constants: Any) -> None:
    """A job's tiles cover as many rows as its `field` says.

    Triton takes about as long to choose a compiled kernel as to launch it, so its choice is kept.
    No kernel may be specialised on an argument's value, or on an alignment that can vary.
    """
    name = kernel.fn.__name__
    tile, columns = TILES[name], 0 if name in _WHOLE_ROWS else job.COLUMNS.value
    if not (most := most_tiles(jobs, FIELDS[field], tile["ROWS"], columns)):
        return
    grid, fixed = (most, len(jobs), 1), (*constants.values(), *tile.values())
    if compiled := _COMPILED.get(key := (name, arguments[0].get_device(), fixed)):
        compiled[grid](*arguments, *fixed)
    else:
        _COMPILED[key] = kernel[grid](*arguments, **constants, **tile, **OPTIONS)


def exchange(jobs: Jobs, arena: Tensor) -> None:
    _run(forward.exchange, jobs, "moves", arena)


def gather(jobs: Jobs, arena: Tensor, copies: Tensor) -> None:
    _run(forward.gather, jobs, "groups", arena, copies)


def deal(jobs: Jobs, skip: int, arena: Tensor, out: Tensor) -> None:
    _run(forward.deal, jobs[skip:], "groups", arena, out, 2 * skip * JOB_SIZE)


def pool(
    jobs: Jobs, skip: int, arena: Tensor, copies: Tensor | None, out: Tensor, winners: Tensor | None
) -> None:
    """The features' jobs follow those of `skip` tables. They read `copies` if that is given."""
    source, sizes = out if copies is None else copies, (2 * skip * JOB_SIZE, out.shape[1])
    copied, features = copies is not None, jobs[skip:]
    _run(forward.pool, features, "groups", arena, source, out, *sizes, COPIED=copied)
    if winners is not None:
        _run(
            forward.pool_max, features, "groups", arena, source, out, winners, *sizes, COPIED=copied
        )


def reduce(
    jobs: Jobs,
    own: Tensor | None,
    arena: Tensor,
    grads: Tensor,
    winners: Tensor | None,
    sums: Sums,
    summed: bool = False,
) -> None:
    """`own` has the jobs of a pass that merges; those of any other are in the forward's arena."""
    targets = sums.tensor, sums.link.alarm, sums.number
    if own is not None:
        _run(backward.carry, jobs, "total", own, *targets)
    arrays = (arena if own is None else own, arena, grads, arena if winners is None else winners)
    flags = {"MERGES": own is not None, "SUMMED": summed, "MAX": winners is not None}
    _run(backward.reduce, jobs, "groups", *arrays, *targets, **flags)


def dots(jobs: Jobs, skip: int, arena: Tensor, copies: Tensor, grads: Tensor, out: Tensor) -> None:
    sizes = 2 * skip * JOB_SIZE, grads.shape[1]
    _run(backward.dots, jobs[skip:], "groups", arena, copies, grads, out, *sizes)


def update(jobs: Jobs, arena: Tensor) -> None:
    """One launch for each rule, and another where it shrinks."""
    numbers = column(jobs, "rule")
    for number in set(numbers.tolist()):
        _run(step.update, jobs, "groups", arena, NUMBER=number, RULE=RULES[number])
    if any_has(jobs, "swept"):
        for number in set(numbers[column(jobs, "swept") > 0].tolist()):
            _run(step.shrink, jobs, "swept", arena, NUMBER=number, RULE=RULES[number])
