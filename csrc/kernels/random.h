// Random numbers without a generator: each is a hash of its row's noise and its column.
// Users' tables depend on these values, so they can never change.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

template <class Vector>
LONGTAIL_INLINE Vector mix32(Vector x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

template <int N>
LONGTAIL_INLINE Words<N> random_words(uint64_t noise, Columns<N> c) {
  const Words<N> low = mix32(c.numbers() * 0x9e3779b9u + static_cast<uint32_t>(noise));
  return mix32(low ^ static_cast<uint32_t>(noise >> 32));
}

// Uniform on the 2^23 midpoints of (0, 1).
template <int N>
LONGTAIL_INLINE Floats<N> uniform(Words<N> words) {
  return (__builtin_convertvector(bits_as<Ints<N>>(words >> 9), Floats<N>) + 0.5f) * 0x1p-23f;
}

template <class Vector, size_t kTerms>
LONGTAIL_INLINE Vector polynomial(Vector x, const float (&highest_first)[kTerms]) {
  Vector sum = Vector{} + highest_first[0];
  for (size_t i = 1; i < kTerms; ++i) sum = sum * x + highest_first[i];
  return sum;
}

// For a positive normal float: x = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
template <int N>
LONGTAIL_INLINE Floats<N> log(Floats<N> x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints<N> shifted = bits_as<Ints<N>>(x) - kRootHalf;
  const auto m = bits_as<Floats<N>>((shifted & 0x7fffff) + kRootHalf);
  const Floats<N> s = (m - 1.0f) / (m + 1.0f);
  return __builtin_convertvector(shifted >> 23, Floats<N>) * 0.693147181f +
         s * polynomial(s * s, {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f});
}

// Values are made a block at a time, in short passes that the CPU can overlap.
constexpr size_t kBlock = 256;

// Turns probabilities into normal quantiles, with the coefficients of M. Giles, "Approximating the
// erfinv function". `n` is a multiple of the lanes.
inline void to_normal(float* block, size_t n) {
  float w[kBlock], ratio[kBlock];
  for (Columns<kLanes> c{0}; c.first < n; c.first += kLanes) {
    c.store(w, -log<kLanes>(4.0f * c.load(block) * (1.0f - c.load(block))));
  }
  for (Columns<kLanes> c{0}; c.first < n; c.first += kLanes) {
    c.store(ratio, polynomial(c.load(w) - 2.5f, {2.81022636e-08f, 3.43273939e-07f, -3.5233877e-06f,
                                                 -4.39150654e-06f, 0.00021858087f, -0.00125372503f,
                                                 -0.00417768164f, 0.246640727f, 1.50140941f}));
  }
  for (Columns<kLanes> c{0}; c.first < n; c.first += kLanes) {
    Floats<kLanes> r = c.load(ratio);
    if (const auto in_tail = c.load(w) >= 5.0f; any(in_tail)) [[unlikely]] {
      r = in_tail ? polynomial(
                        sqrt(c.load(w)) - 3.0f,
                        {-0.000200214257f, 0.000100950558f, 0.00134934322f, -0.00367342844f,
                         0.00573950773f, -0.0076224613f, 0.00943887047f, 1.00167406f, 2.83297682f})
                  : r;
    }
    c.store(block, r * (2.0f * c.load(block) - 1.0f) * 1.41421356f);
  }
}

inline void initialise(Init init, const uint64_t* noises, float* const* rows, size_t n,
                       size_t any_dim) {
  with_dim(any_dim, [=](auto fixed_dim) {
    const size_t dim = fixed_dim, width = dim < kBlock ? dim : kBlock, group = kBlock / width;
    float block[kBlock];
    for (size_t first = 0; first < n; first += group) {
      const size_t count = n - first < group ? n - first : group;
      for (size_t column = 0; column < dim; column += width) {
        const size_t used = dim - column < width ? dim - column : width;
        for (size_t r = 0; r < count; ++r) {
          for_columns(used, [&]<int N>(Columns<N> c) {
            const Words<N> words = random_words(noises[first + r], Columns<N>{column + c.first});
            c.store(block + r * used, uniform<N>(words));
          });
        }
        size_t filled = count * used;
        while (filled % kLanes != 0) block[filled++] = 0.5f;
        if (init.normal) to_normal(block, filled);
        for (size_t r = 0; r < count; ++r) {
          float* row = rows[first + r] + column;
          for_columns(used, [&](auto c) {
            c.store(row, init.offset + init.scale * c.load(block + r * used));
          });
        }
      }
    }
  });
}

}  // namespace
}  // namespace longtail
