# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""Rows into their slots, and bags into vectors."""

import triton
import triton.language as tl

from longtail.device.kernels import job as J


@triton.jit
def exchange(arena, ROWS: tl.constexpr):
    """The rows that are moving in change places with their slots' old ones."""
    job, _ = J.own(arena)
    moves = tl.load(job + J.MOVES)
    if tl.program_id(0) * ROWS < moves:
        dim, width = tl.load(job + J.DIM), tl.load(job + J.WIDTH)
        stride = tl.load(job + J.STRIDE)
        i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        slot = tl.load(arena + tl.load(job + J.SLOTS) + i, i < moves, other=0)
        held = tl.load(job + J.TIER).to(tl.pointer_type(tl.int32)) + slot * stride
        values = tl.load(job + J.VALUES) + i * dim
        states = tl.load(job + J.STATES) + i * width - dim
        tags = tl.load(job + J.TAGS) + i * 2 - dim - width
        first = 0
        while first < stride:
            c = first + tl.arange(0, J.COLUMNS)[None, :]
            mask = (i < moves) & (c < stride)
            staged = arena + tl.where(c < dim, values, tl.where(c < dim + width, states, tags)) + c
            coming, going = tl.load(staged, mask), tl.load(held + c, mask)
            tl.debug_barrier()  # Another thread may hold the same element.
            tl.store(held + c, coming, mask)
            tl.store(staged, going, mask)
            first += J.COLUMNS


@triton.jit
def gather(arena, copies, ROWS: tl.constexpr):
    """Copies each table's distinct rows, for a backward pass that needs them as they were."""
    job, _ = J.own(arena)
    dim, _first, keys, c = J.tile(job, ROWS)
    live = keys < tl.load(job + J.GROUPS)
    mask = live & (c < dim)
    row = _rows(arena, copies, job, dim, keys, live, False)
    at = tl.load(job + J.FIRST) + keys.to(tl.int64) * dim + c
    tl.store(copies + at, tl.load(row + c, mask), mask)


@triton.jit(do_not_specialize=["skip"])
def deal(arena, out, skip: tl.int32, ROWS: tl.constexpr):
    """Copies each term's vector to its position in a payload. The jobs begin `skip` words in."""
    job, _ = J.own(arena + skip)
    dim, _first, terms, c = J.tile(job, ROWS)
    live = terms < tl.load(job + J.GROUPS)
    mask = live & (c < dim)
    keys = tl.load(arena + tl.load(job + J.SOURCES) + terms, live, other=0)
    at = tl.load(arena + tl.load(job + J.POSITIONS) + terms, live, other=0)
    tl.store(out + at + c, tl.load(_rows(arena, out, job, dim, keys, live, False) + c, mask), mask)


@triton.jit
def _rows(arena, copies, job, dim, keys, live, COPIED: tl.constexpr):
    """The addresses of the vectors of the table's distinct keys with these numbers."""
    if COPIED:
        rows = copies + tl.load(job + J.FIRST) + keys.to(tl.int64) * dim
    else:
        place = tl.load(arena + tl.load(job + J.PLACES) + keys, live, other=0)
        staged = (arena + tl.load(job + J.VALUES)).to(tl.int64)
        rows = J.address(tl.load(job + J.TIER), tl.load(job + J.STRIDE), staged, dim, place)
    return rows


@triton.jit(do_not_specialize=["skip", "width"])
def pool(
    arena,
    copies,
    out,
    skip: tl.int32,
    width: tl.int64,
    COPIED: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Sums each bag's scaled vectors, in order. The features' jobs begin `skip` words in."""
    job, _ = J.own(arena + skip)
    dim, _first, bags, c = J.tile(job, ROWS)
    live, begin, size = J.groups(arena, job, bags)
    if tl.load(job + J.MODE) != J.MAX_MODE:
        sources, scales = arena + tl.load(job + J.SOURCES) + begin, tl.load(job + J.SCALES)
        weights = (arena + scales + begin).to(tl.pointer_type(tl.float32))
        weighted, total = J.provided(live, scales), tl.full((ROWS, J.COLUMNS), 0, tl.float32)
        done, longest = 0, tl.max(size)
        while done < longest:
            for ahead in tl.static_range(UNROLL):
                has = done + ahead < size
                keys = tl.load(sources + done + ahead, has, other=0)
                weight = tl.load(weights + done + ahead, has & weighted, other=1.0)
                rows = _rows(arena, copies, job, dim, keys, has, COPIED)
                total += tl.load(rows + c, has & (c < dim), other=0.0) * weight
            done += UNROLL
        at = bags.to(tl.int64) * width + tl.load(job + J.COLUMN) + c
        tl.store(out + at, total, live & (c < dim))


@triton.jit(do_not_specialize=["skip", "width"])
def pool_max(
    arena,
    copies,
    out,
    winners,
    skip: tl.int32,
    width: tl.int64,
    COPIED: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each bag's largest values, and the keys that gave them. The first of equals wins."""
    job, _ = J.own(arena + skip)
    dim, _first, bags, c = J.tile(job, ROWS)
    live, begin, size = J.groups(arena, job, bags)
    if tl.load(job + J.MODE) == J.MAX_MODE:
        sources = arena + tl.load(job + J.SOURCES) + begin
        best = tl.full((ROWS, J.COLUMNS), 0, tl.float32)
        winner = tl.full((ROWS, J.COLUMNS), -1, tl.int32)
        done, longest = 0, tl.max(size)
        while done < longest:
            has = done < size
            keys = tl.load(sources + done, has, other=0)
            rows = _rows(arena, copies, job, dim, keys, has, COPIED)
            value = tl.load(rows + c, has & (c < dim), other=0.0)
            wins = has & ((winner < 0) | (value > best))
            best, winner = tl.where(wins, value, best), tl.where(wins, keys, winner)
            done += 1
        at = bags.to(tl.int64) * width + tl.load(job + J.COLUMN) + c
        tl.store(out + at, best, live & (c < dim))
        tl.store(winners + at, winner, live & (c < dim))
