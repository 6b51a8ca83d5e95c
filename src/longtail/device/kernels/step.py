# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""The step: what all update rules have in common, as in csrc/kernels/update.h."""

import triton
import triton.language as tl

from longtail.device.kernels import half, rules
from longtail.device.kernels import job as J


@triton.jit
def _coefficients(reals):
    k = reals + J.COEFFICIENTS
    return (
        tl.load(k).to(tl.float32),
        tl.load(k + 1).to(tl.float32),
        tl.load(k + 2).to(tl.float32),
        tl.load(k + 3).to(tl.float32),
        tl.load(k + 4).to(tl.float32),
    )


@triton.jit
def _open(arena, job, place, live, seed):
    """The addresses of these rows' vectors and states, their scalar's, and their noise."""
    dim, width = tl.load(job + J.DIM), tl.load(job + J.WIDTH)
    tier, stride, base = tl.load(job + J.TIER), tl.load(job + J.STRIDE), arena.to(tl.int64)
    row = J.address(tier, stride, base + 4 * tl.load(job + J.VALUES), dim, place)
    state = J.address(tier + 4 * dim, stride, base + 4 * tl.load(job + J.STATES), width, place)
    noise = tl.full(place.shape, 0, tl.uint64)
    if tl.load(job + J.DTYPE) != 0:
        staged = base + 4 * tl.load(job + J.TAGS)
        tags = J.address(tier + 4 * (dim + width), stride, staged, 2, place)
        noise = half.key_noise(seed, tags, live)
    vectors = tl.load(job + J.VECTORS)
    return row, state, state + vectors * dim, J.provided(live, width - vectors * dim), noise


@triton.jit
def _read(row, state, dim, vectors, c, mask):
    """Some columns of the rows, and of their state's two vectors."""
    w = tl.load(row + c, mask, other=0.0)
    a = tl.load(state + c, J.provided(mask, vectors), other=0.0)
    return w, a, tl.load(state + dim + c, J.provided(mask, vectors - 1), other=0.0)


@triton.jit
def update(arena, NUMBER: tl.constexpr, RULE: tl.constexpr, ROWS: tl.constexpr):
    """Applies one rule to the keys of the jobs that have it."""
    job, reals = J.own(arena)
    count = tl.load(job + J.GROUPS)
    if (tl.program_id(0) * ROWS < count) & (tl.load(job + J.RULE) == NUMBER):
        dim, vectors = tl.load(job + J.DIM).to(tl.int32), tl.load(job + J.VECTORS)
        dtype, k = tl.load(job + J.DTYPE), _coefficients(reals)
        scale = tl.load(reals + J.SCALE).to(tl.float32)
        decay = tl.load(reals + J.DECAY).to(tl.float32)
        keys = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        place = tl.load(arena + tl.load(job + J.PLACES) + keys, keys < count, other=-1)
        live = (keys < count) & (place != J.NOWHERE)
        sums = tl.load(job + J.SUMS).to(tl.pointer_type(tl.float32)) + keys.to(tl.int64) * dim
        row, state, last, has_last, noise = _open(arena, job, place, live, tl.load(job + J.NOISE))
        s = tl.load(last, has_last, other=0.0)

        squares = tl.full((ROWS, 1), 0, tl.float32)
        if RULE == "rowwise_adagrad" or RULE == "ftrl":
            partial = tl.full((ROWS, J.COLUMNS), 0, tl.float32)
            first = 0
            while first < dim:
                c = first + tl.arange(0, J.COLUMNS)[None, :]
                mask = live & (c < dim)
                w, a, b = _read(row, state, dim, vectors, c, mask)
                g = tl.load(sums + c, mask, other=0.0) * scale + w * decay
                x = rules.across(RULE, k, g, w, a, b)
                partial += x * x
                first += J.COLUMNS
            squares = J.fold(partial, ROWS)
        next_s = rules.scalar(RULE, k, s, squares, dim)

        first = 0
        while first < dim:
            c = first + tl.arange(0, J.COLUMNS)[None, :]
            mask = live & (c < dim)
            w, a, b = _read(row, state, dim, vectors, c, mask)
            g = tl.load(sums + c, mask, other=0.0) * scale + w * decay
            w, a, b = rules.apply(RULE, k, g, w, a, b, s, next_s, squares)
            if dtype != half.FLOAT32:
                w = half.rounded(w, dtype, noise, c)
            tl.debug_barrier()  # Another thread may hold the same element.
            tl.store(row + c, w, mask)
            tl.store(state + c, a, J.provided(mask, vectors))
            tl.store(state + dim + c, b, J.provided(mask, vectors - 1))
            first += J.COLUMNS
        tl.store(last, next_s, has_last)


@triton.jit
def shrink(arena, NUMBER: tl.constexpr, RULE: tl.constexpr, ROWS: tl.constexpr):
    """L2 on every slot, and on the arena's rows: those are on their way back to the host."""
    job, reals = J.own(arena)
    dim, first, i, c = J.tile(job, ROWS)
    used, steps = tl.load(job + J.USED), tl.load(job + J.SHRINK_EVERY)
    count = tl.load(job + J.SWEPT)
    if (first < count) & (tl.load(job + J.RULE) == NUMBER):
        place, live = tl.where(i < used, i, used - 1 - i), i < count
        seed, dtype = tl.load(job + J.SHRINK_NOISE), tl.load(job + J.DTYPE)
        row, state, last, has_last, noise = _open(arena, job, place, live, seed)
        w, a, b = _read(row, state, dim, tl.load(job + J.VECTORS), c, live & (c < dim))
        rate = rules.rate(RULE, _coefficients(reals), a, b, tl.load(last, has_last, other=0.0))
        # Carried as (1 + x)^n - 1, since 1 + x would round a small x away.
        square = rate * tl.load(reals + J.SHRINK).to(tl.float32)
        excess = tl.full((ROWS, J.COLUMNS), 0, tl.float32)
        while steps > 0:
            square = tl.where(square < 1e18, square, 1e18)
            excess = tl.where(steps % 2 == 1, excess + square + excess * square, excess)
            square *= square + 2
            steps //= 2
        w = tl.where(excess < 1e-2, w - w * tl.div_rn(excess, 1 + excess), tl.div_rn(w, 1 + excess))
        w = tl.where(w * w > 0, w, 0.0)
        if dtype != half.FLOAT32:
            w = half.rounded(w, dtype, noise, c)
        tl.debug_barrier()  # Another thread may hold the same element.
        tl.store(row + c, w, live & (c < dim))
