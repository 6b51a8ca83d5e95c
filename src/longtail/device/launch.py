"""Starts the kernels: the size of their tiles and grids, and which of them a call needs."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from longtail._core.device import FIELDS, JOB_SIZE, RULES
from longtail.device.kernels import backward, forward, job, step

Jobs: TypeAlias = NDArray[np.int64]
"""The host's copy of some jobs, a row each."""

# No result depends on these.
TILES: dict[str, dict[str, int]] = {
    "exchange": {"ROWS": 32},
    "gather": {"ROWS": 32},
    "pool": {"ROWS": 16, "UNROLL": 4},
    "pool_max": {"ROWS": 16},
    "carry": {"ROWS": 32},
    "reduce": {"ROWS": 8, "UNROLL": 16},
    "dots": {"ROWS": 16},
    "update": {"ROWS": 16},
    "shrink": {"ROWS": 16},
}
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def column(jobs: Jobs, field: str) -> NDArray[np.int64]:
    return jobs[:, FIELDS[field]]


def _run(kernel: Any, rows: Jobs, dims: Jobs | None, *arguments: Any, **constants: Any) -> None:
    """A job's tiles cover its `rows`, and its `dims` too unless the kernel loops over those."""
    tile, width = TILES[kernel.fn.__name__], job.COLUMNS.value
    tiles = (rows + (tile["ROWS"] - 1)) // tile["ROWS"]
    if most := int((tiles if dims is None else tiles * ((dims + (width - 1)) // width)).max()):
        kernel[most, len(rows)](*arguments, **constants, **tile, **OPTIONS)


def _over(kernel: Any, jobs: Jobs, field: str, *arguments: Any, **constants: Any) -> None:
    _run(kernel, column(jobs, field), column(jobs, "dim"), *arguments, **constants)


def exchange(jobs: Jobs, arena: Tensor) -> None:
    _run(forward.exchange, column(jobs, "moves"), None, arena)


def gather(jobs: Jobs, arena: Tensor, copies: Tensor) -> None:
    _over(forward.gather, jobs, "groups", arena, copies)


def pool(
    jobs: Jobs, skip: int, arena: Tensor, copies: Tensor | None, out: Tensor, winners: Tensor | None
) -> None:
    """The features' jobs follow those of `skip` tables. They read `copies` if that is given."""
    source, sizes = out if copies is None else copies, (2 * skip * JOB_SIZE, out.shape[1])
    copied, features = copies is not None, jobs[skip:]
    _over(forward.pool, features, "groups", arena, source, out, *sizes, COPIED=copied)
    if winners is not None:
        _over(
            forward.pool_max, features, "groups", arena, source, out, winners, *sizes, COPIED=copied
        )


def reduce(
    jobs: Jobs,
    own: Tensor | None,
    arena: Tensor,
    grads: Tensor,
    winners: Tensor | None,
    sums: Tensor,
    summed: bool = False,
) -> None:
    """`own` has the jobs of a pass that merges; those of any other are in the forward's arena."""
    if own is not None:
        _over(backward.carry, jobs, "total", own, sums)
    arrays = (arena if own is None else own, arena, grads, arena if winners is None else winners)
    flags = {"MERGES": own is not None, "SUMMED": summed, "MAX": winners is not None}
    _over(backward.reduce, jobs, "groups", *arrays, sums, **flags)


def dots(jobs: Jobs, skip: int, arena: Tensor, copies: Tensor, grads: Tensor, out: Tensor) -> None:
    sizes = 2 * skip * JOB_SIZE, grads.shape[1]
    _run(backward.dots, column(jobs[skip:], "groups"), None, arena, copies, grads, out, *sizes)


def update(jobs: Jobs, arena: Tensor) -> None:
    """One launch for each rule, and another where it shrinks."""
    numbers, shrinks = column(jobs, "rule"), column(jobs, "shrink_every") > 0
    for number in set(numbers.tolist()):
        rule, own = {"NUMBER": number, "RULE": RULES[number]}, numbers == number
        _run(step.update, column(jobs, "groups") * own, None, arena, **rule)
        if (swept := own & shrinks).any():
            rows = (column(jobs, "used") + column(jobs, "staged")) * swept
            _run(step.shrink, rows, column(jobs, "dim"), arena, **rule)
