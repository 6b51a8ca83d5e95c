# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""The output's gradient into a sum for each key. No float is ever added atomically."""

import triton
import triton.language as tl

from longtail._core import LARGEST_TO_SQUARE
from longtail.device.kernels import job as J

_SAFE = tl.constexpr(LARGEST_TO_SQUARE)


@triton.jit
def _flag(alarm, number, values):
    """Writes the pass's number to the host's `alarm` if a value is too large, or no number."""
    tl.store(alarm + tl.full(values.shape, 0, tl.int32), number, ~(tl.abs(values) <= _SAFE))


@triton.jit(do_not_specialize=["number"])
def carry(jobs, sums, alarm, number: tl.int64, ROWS: tl.constexpr):
    """Starts a table's sums from its pending ones, and those of new keys from zero."""
    job, reals = J.own(jobs)
    dim, _first, keys, c = J.tile(job, ROWS)
    at = keys.to(tl.int64) * dim + c
    pending = tl.load(job + J.SUMS).to(tl.pointer_type(tl.float32))
    old = (keys < tl.load(job + J.CARRIED)) & (c < dim)
    value = tl.load(pending + at, old, other=0.0) * tl.load(reals + J.SCALE).to(tl.float32)
    tl.store(
        sums + tl.load(job + J.TARGET) + at, value, (keys < tl.load(job + J.TOTAL)) & (c < dim)
    )
    _flag(alarm, number, value)


@triton.jit(do_not_specialize=["number"], do_not_specialize_on_alignment=["grads"])
def reduce(
    jobs,
    arena,
    grads,
    winners,
    sums,
    alarm,
    number: tl.int64,
    MERGES: tl.constexpr,
    SUMMED: tl.constexpr,
    MAX: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Sums each key's terms in order of arrival.

    MERGES: They go on from what `carry` left. SUMMED: `grads` has each key's sum already.
    MAX: Where `winners` is not negative, only the key that it names takes the gradient, once.
    """
    job, _ = J.own(jobs)
    dim, first, keys, c = J.tile(job, ROWS)
    if first < tl.load(job + J.GROUPS):
        live, begin, size = J.groups(arena, job, keys)
        mask, rows = live & (c < dim), keys
        if MERGES:
            positions = tl.load(job + J.POSITIONS)
            rows = tl.load(jobs + positions + keys, J.provided(live, positions), other=keys)
        target = sums + tl.load(job + J.TARGET) + rows.to(tl.int64) * dim + c
        total = tl.full((ROWS, J.COLUMNS), 0, tl.float32)
        if MERGES:
            total = tl.load(target, mask, other=0.0)
            tl.debug_barrier()  # Another thread may hold the same element.
        if SUMMED:
            own = grads + tl.load(job + J.FIRST) + keys.to(tl.int64) * dim
            total += tl.load(own + c, mask, other=0.0)
        else:
            scales = tl.load(job + J.SCALES)
            sources = arena + tl.load(job + J.SOURCES) + begin
            weights = (arena + scales + begin).to(tl.pointer_type(tl.float32))
            terms = (sources, weights, J.provided(live, scales), size, keys, c, c < dim)
            longest = tl.max(size)
            whole = (longest + UNROLL * 7 // 8) // UNROLL * UNROLL  # But for a few, round up.
            total = _add(total, grads, winners, terms, 0, whole, UNROLL, MAX)
            total = _add(total, grads, winners, terms, whole, longest, 1, MAX)
        tl.store(target, total, mask)
        _flag(alarm, number, total)


@triton.jit
def _add(total, grads, winners, terms, start, stop, STEP: tl.constexpr, MAX: tl.constexpr):
    """Adds terms [start, stop) one by one, with the loads of STEP of them in flight at once."""
    sources, weights, weighted, size, keys, c, inside = terms
    done = stop * 0 + start
    while done < stop:
        for ahead in tl.static_range(STEP):
            has = done + ahead < size
            source = tl.load(sources + done + ahead, has, other=0)
            weight = tl.load(weights + done + ahead, has & weighted, other=1.0)
            takes = has & inside
            if MAX:
                follows = J.provided(has, done + ahead)
                before = tl.load(sources + done + ahead - 1, follows, other=-1)
                winner = tl.load(winners + source + c, takes, other=0)
                takes &= (winner < 0) | ((winner == keys) & (before != source))
            total += tl.load(grads + source + c, takes, other=0.0) * weight
        done += STEP
    return total


@triton.jit(do_not_specialize=["skip", "width"], do_not_specialize_on_alignment=["grads"])
def dots(arena, copies, grads, out, skip: tl.int32, width: tl.int64, ROWS: tl.constexpr):
    """The product of each term's vector with its bag's gradient."""
    job, _ = J.own(arena + skip)
    dim = tl.load(job + J.DIM)
    bags = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    _live, begin, size = J.groups(arena, job, bags)
    grad = grads + bags.to(tl.int64) * width + tl.load(job + J.COLUMN)
    done, longest = 0, tl.max(size)
    while done < longest:
        has = done < size
        keys = tl.load(arena + tl.load(job + J.SOURCES) + begin + done, has, other=0)
        row = copies + tl.load(job + J.FIRST) + keys * dim
        partial = tl.full((ROWS, J.COLUMNS), 0, tl.float32)
        first = 0
        while first < dim:
            c = first + tl.arange(0, J.COLUMNS)[None, :]
            mask = has & (c < dim)
            partial += tl.load(row + c, mask, other=0.0) * tl.load(grad + c, mask, other=0.0)
            first += J.COLUMNS
        tl.store(out + tl.load(job + J.FIRST_TERM) + begin + done, J.fold(partial, ROWS), has)
        done += 1
