// The loops of a linear layer on repeated vectors: small products, and sums of chosen rows.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

template <int kVectors, int N>
struct Stripe {
  static constexpr int kCount = kVectors, kWidth = N;
  size_t first;
  LONGTAIL_INLINE Columns<N> operator[](int v) const { return {first + v * N}; }
};

// Covers n columns with stripes of kMost vectors, and then with single ones.
template <int kMost, class Body>
LONGTAIL_INLINE void for_stripes(size_t n, const Body& body) {
  size_t first = 0;
  for (; first + kMost * kLanes <= n; first += kMost * kLanes) body(Stripe<kMost, kLanes>{first});
  for_columns(n, [&](auto at) { body(Stripe<1, at.kCount>{at.first}); }, first);
}

template <int kRows, class At>
LONGTAIL_INLINE void small_tile(View a, Matrix<const float> b, Matrix<float> out, At at, size_t k,
                                bool adds) {
  using Vector = Floats<At::kWidth>;
  Vector sums[kRows][At::kCount];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int v = 0; v < At::kCount; ++v) {
      sums[row][v] = adds ? at[v].load(out.data + row * out.stride) : Vector{};
    }
  }
  for (size_t i = 0; i < k; ++i) {
    Vector x[At::kCount];
#pragma GCC unroll 2
    for (int v = 0; v < At::kCount; ++v) x[v] = at[v].load(b.data + i * b.stride);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const float factor = a.data[row * a.row + i * a.column];
#pragma GCC unroll 2
      for (int v = 0; v < At::kCount; ++v) sums[row][v] += factor * x[v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int v = 0; v < At::kCount; ++v) at[v].store(out.data + row * out.stride, sums[row][v]);
  }
}

void small_multiply(View a, Matrix<const float> b, Matrix<float> out, size_t m, size_t n, size_t k,
                    bool adds) {
  size_t top = 0;
  const auto strips = [&]<int kRows>(size_t end) {
    for (; top + kRows <= end; top += kRows) {
      const View rows = {a.data + top * a.row, a.row, a.column};
      const Matrix<float> to = {out.data + top * out.stride, out.stride};
      for_stripes<2>(n, [&](auto at) __attribute__((always_inline)) {
        small_tile<kRows>(rows, b, to, at, k, adds);
      });
    }
  };
  strips.operator()<6>(m);
  strips.operator()<4>(m);
  strips.operator()<1>(m);
}

void add_picks(const Picks* picks, size_t count, size_t rows, size_t n, float* sums) {
  for (size_t row = 0; row < rows; ++row, sums += n) {
    for_stripes < 64 / kLanes<8 ? 64 / kLanes : 8>(
                           n,
                           [=](auto at) __attribute__((always_inline)) {
                             Floats<at.kWidth> total[at.kCount];
#pragma GCC unroll 8
                             for (int v = 0; v < at.kCount; ++v) total[v] = at[v].load(sums);
                             for (size_t i = 0; i < count; ++i) {
                               const float* picked = picks[i].from + picks[i].slots[row] * n;
#pragma GCC unroll 8
                               for (int v = 0; v < at.kCount; ++v) total[v] += at[v].load(picked);
                             }
#pragma GCC unroll 8
                             for (int v = 0; v < at.kCount; ++v) at[v].store(sums, total[v]);
                           });
  }
}

void sum_rows(Matrix<const float> from, const uint32_t* starts, const uint32_t* rows, size_t groups,
              size_t n, float* out) {
  constexpr size_t kRun = 8;  // Rows at a time, so that each is read from end to end.
  for (size_t group = 0; group < groups; ++group, out += n) {
    for (size_t begin = starts[group]; begin < starts[group + 1]; begin += kRun) {
      const size_t end = begin + kRun < starts[group + 1] ? begin + kRun : starts[group + 1];
      const bool adds = begin > starts[group];
      for_stripes<8>(n, [=](auto at) __attribute__((always_inline)) {
        Floats<at.kWidth> total[at.kCount];
#pragma GCC unroll 8
        for (int v = 0; v < at.kCount; ++v) {
          total[v] = adds ? at[v].load(out) : Floats<at.kWidth>{};
        }
        for (size_t i = begin; i < end; ++i) {
          const float* row = from.data + rows[i] * from.stride;
#pragma GCC unroll 8
          for (int v = 0; v < at.kCount; ++v) total[v] += at[v].load(row);
        }
#pragma GCC unroll 8
        for (int v = 0; v < at.kCount; ++v) at[v].store(out, total[v]);
      });
    }
  }
}

}  // namespace
}  // namespace longtail::dense
