# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""Rounding for 16-bit rows, as in csrc/kernels/half.h. The device keeps them widened."""

import triton
import triton.language as tl

from longtail._core import Dtype

FLOAT32, _BFLOAT16 = tl.constexpr(Dtype.float32.value), tl.constexpr(Dtype.bfloat16.value)
_REBIAS = tl.constexpr((127 - 15) << 23)
_LEAST_NORMAL = tl.constexpr((127 - 14) << 23)


@triton.jit
def key_noise(seed, tags, live):
    """The 64 random bits of the keys whose two words are at `tags`."""
    words = tags.to(tl.pointer_type(tl.uint32))
    low, high = tl.load(words, live, other=0), tl.load(words + 1, live, other=0)
    x = (low.to(tl.uint64) | (high.to(tl.uint64) << 32)) ^ seed.to(tl.uint64, bitcast=True)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _mix32(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def rounded(x, dtype, noise, columns):
    """`x` at a neighbouring value of `dtype`, with the odds that make it unbiased."""
    low = _mix32(columns.to(tl.uint32) * 0x9E3779B9 + noise.to(tl.uint32))
    random = _mix32(low ^ (noise >> 32).to(tl.uint32))
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    sign = x.to(tl.int32, bitcast=True) ^ bits
    if dtype == _BFLOAT16:
        bits = (tl.minimum(bits, 0x7F7F0000) + (random >> 16).to(tl.int32)) >> 16 << 16
    else:
        bits = tl.minimum(bits, 0x477FE000)
        # Below 2^-14 the format is fixed point. The lowest bit records that something was cut off.
        scaled = tl.where(bits < _LEAST_NORMAL, bits, 0).to(tl.float32, bitcast=True) * 2.0**37
        fixed = scaled.to(tl.int32)
        fixed |= (fixed.to(tl.float32) != scaled).to(tl.int32)
        bits = tl.where(bits < _LEAST_NORMAL, fixed, bits - _REBIAS)
        half = (bits + (random >> 19).to(tl.int32)) >> 13
        tiny = (half.to(tl.float32) * 2.0**-24).to(tl.int32, bitcast=True)
        bits = tl.where(half < 0x400, tiny, (half << 13) + _REBIAS)
    return (bits | sign).to(tl.float32, bitcast=True)
