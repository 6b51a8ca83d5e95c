// Rows of 16-bit floats. Arithmetic is always float32; these convert at the edges.
//
// Conversions work on the bits, so they need no CPU support. Values past a format's range become
// its largest, never infinity.
#pragma once

#include "kernels/random.h"

namespace longtail {
namespace {

template <int N>
using Halves = typename VectorOf<uint16_t, N>::Type;

constexpr int32_t kRebias = (127 - 15) << 23;
constexpr int32_t kLeastNormal = kRebias + (1 << 23);  // 2^-14, as a float32's bits.

template <int N>
LONGTAIL_INLINE Floats<N> widen(Dtype dtype, Ints<N> half) {
  if (dtype == Dtype::kBfloat16) return bits_as<Floats<N>>(half << 16);
  const Ints<N> magnitude = half & 0x7fff;
  const auto tiny = bits_as<Ints<N>>(__builtin_convertvector(magnitude, Floats<N>) * 0x1p-24f);
  const Ints<N> bits = magnitude < 0x400 ? tiny : (magnitude << 13) + kRebias;
  return bits_as<Floats<N>>(bits | (half & 0x8000) << 16);
}

// Adds `bump(kept bits, how many are dropped)` below the last bit kept, and truncates.
template <int N, class Bump>
LONGTAIL_INLINE Ints<N> narrow(Dtype dtype, Floats<N> x, const Bump& bump) {
  const Ints<N> sign = (bits_as<Ints<N>>(x) >> 16) & 0x8000;
  const Ints<N> largest = Ints<N>{} + (dtype == Dtype::kBfloat16 ? 0x7f7f0000 : 0x477fe000);
  Ints<N> bits = bits_as<Ints<N>>(x) & INT32_MAX;
  bits = bits < largest ? bits : largest;
  if (dtype == Dtype::kBfloat16) return sign | (bits + bump(bits >> 16, 16)) >> 16;
  // Below 2^-14 the format is fixed point. The lowest bit records that something was cut off.
  const Floats<N> scaled = bits_as<Floats<N>>(bits < kLeastNormal ? bits : 0) * 0x1p37f;
  Ints<N> fixed = __builtin_convertvector(scaled, Ints<N>);
  fixed |= (__builtin_convertvector(fixed, Floats<N>) != scaled) & 1;
  bits = bits < kLeastNormal ? fixed : bits - kRebias;
  return sign | (bits + bump(bits >> 13, 13)) >> 13;
}

template <int N>
LONGTAIL_INLINE void store_halves(Columns<N> c, void* row, Ints<N> x) {
  const auto halves = __builtin_convertvector(x, Halves<N>);
  __builtin_memcpy(static_cast<uint16_t*>(row) + c.first, &halves, sizeof halves);
}

inline void decode(Dtype dtype, const void* row, float* out, size_t dim) {
  if (dtype == Dtype::kFloat32) {
    for_columns(dim, [=](auto c) { c.store(out, c.load(static_cast<const float*>(row))); });
    return;
  }
  for_columns(dim, [=]<int N>(Columns<N> c) {
    Halves<N> halves;
    __builtin_memcpy(&halves, static_cast<const uint16_t*>(row) + c.first, sizeof halves);
    c.store(out, widen<N>(dtype, __builtin_convertvector(halves, Ints<N>)));
  });
}

// To the nearest value, ties to even.
inline void encode(Dtype dtype, const float* values, void* row, size_t dim) {
  if (dtype == Dtype::kFloat32) return decode(dtype, values, static_cast<float*>(row), dim);
  for_columns(dim, [=]<int N>(Columns<N> c) {
    const auto bump = [](Ints<N> kept, int dropped) {
      return (kept & 1) + ((1 << (dropped - 1)) - 1);
    };
    store_halves(c, row, narrow<N>(dtype, c.load(values), bump));
  });
}

// Up or down with the odds that make it unbiased, so that updates too small to show still add up.
inline void encode_stochastic(Dtype dtype, uint64_t noise, const float* values, void* row,
                              size_t dim) {
  for_columns(dim, [=]<int N>(Columns<N> c) {
    const auto bump = [=](Ints<N>, int dropped) {
      return bits_as<Ints<N>>(random_words(noise, c) >> (32 - dropped));
    };
    store_halves(c, row, narrow<N>(dtype, c.load(values), bump));
  });
}

}  // namespace
}  // namespace longtail
