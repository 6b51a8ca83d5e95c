# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""The fields of `Job` in csrc/device/job.h, and what all kernels do with them."""

import zlib

import triton
import triton.language as tl

from longtail._core.device import FIELDS, JOB_SIZE
from longtail._core.lookup import Mode


def _fields(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(FIELDS[name]) for name in names.split()]


DIM, PLACES, TIER, STRIDE, WIDTH = _fields("dim places tier stride width")
VALUES, STATES, TAGS, MOVES, SLOTS = _fields("values states tags moves slots")
GROUPS, STARTS, SOURCES, SCALES, MODE = _fields("groups starts sources scales mode")
COLUMN, FIRST_TERM, FIRST, SUMS, SCALE = _fields("column first_term first sums scale")
CARRIED, TOTAL, TARGET, POSITIONS = _fields("carried total target positions")
RULE, VECTORS, DTYPE, DECAY, NOISE, USED = _fields("rule vectors dtype decay noise used")
SHRINK, SHRINK_EVERY, SHRINK_NOISE = _fields("shrink shrink_every shrink_noise")
SWEPT, COEFFICIENTS = _fields("swept coefficients")

COLUMNS = tl.constexpr(16)
"""A tile's width: as many as the partial sums of the host's dot product."""
NOWHERE = tl.constexpr(-(2**31))
MAX_MODE = tl.constexpr(Mode.max.value)

_SIZE = tl.constexpr(JOB_SIZE)
_VERSION = tl.constexpr(zlib.crc32(repr(FIELDS).encode()))


@triton.jit
def own(arena):
    """This program's job, as integers and as doubles."""
    tl.static_assert(_VERSION >= 0)  # Puts the fields' order into the key of Triton's cache.
    job = arena.to(tl.pointer_type(tl.int64)) + tl.program_id(1) * _SIZE
    return job, job.to(tl.pointer_type(tl.float64))


@triton.jit
def tile(job, ROWS: tl.constexpr):
    """The job's dim, and this program's first row, rows (ROWS, 1) and columns (1, COLUMNS)."""
    dim = tl.load(job + DIM).to(tl.int32)
    across = tl.maximum((dim + COLUMNS - 1) // COLUMNS, 1)
    first = tl.program_id(0) // across * ROWS
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return dim, first, first + tl.arange(0, ROWS)[:, None], columns[None, :]


@triton.jit
def provided(mask, number):
    """`mask` if the number is positive, else nothing. The interpreter cannot broadcast a truth."""
    return mask & (tl.broadcast_to(number, mask.shape) > 0)


@triton.jit
def groups(arena, job, numbers):
    """Whether the job has these groups, and each one's first term and number of terms."""
    starts, live = tl.load(job + STARTS), numbers < tl.load(job + GROUPS)
    listed = provided(live, starts)
    begin = tl.load(arena + starts + numbers, listed, other=numbers)
    end = tl.load(arena + starts + numbers + 1, listed, other=numbers + 1)
    return live, begin, tl.where(live, end - begin, 0)


@triton.jit
def address(tier, stride, staged, width, place):
    """Of one part of the rows at `place`, given where the tier and the arena begin that part."""
    wide = place.to(tl.int64)
    at = tl.where(place >= 0, tier + wide * stride * 4, staged + (-1 - wide) * width * 4)
    return at.to(tl.pointer_type(tl.float32))


@triton.jit
def fold(partial, ROWS: tl.constexpr):
    """Sums (ROWS, COLUMNS) to (ROWS, 1) by halves, as the host's dot product ends."""
    eight = tl.sum(tl.reshape(partial, (ROWS, 2, 8)), 1)
    four = tl.sum(tl.reshape(eight, (ROWS, 2, 4)), 1)
    two = tl.sum(tl.reshape(four, (ROWS, 2, 2)), 1)
    return tl.sum(two, 1)[:, None]
