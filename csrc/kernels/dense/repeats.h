// The loops of layers on repeated vectors: small products, and sums of chosen rows.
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

// Covers n columns with stripes of kMost vectors, and then with ever narrower ones.
template <int kMost, class Body>
LONGTAIL_INLINE void for_stripes(size_t n, const Body& body, size_t first = 0) {
  if constexpr (kMost == 1) {
    for_columns(
        n, [&](auto at) __attribute__((always_inline)) { body(Stripe<1, at.kCount>{at.first}); },
        first);
  } else {
    for (; first + kMost * kLanes <= n; first += kMost * kLanes) body(Stripe<kMost, kLanes>{first});
    for_stripes<kMost / 2>(n, body, first);
  }
}

template <int kRows, class At>
LONGTAIL_INLINE void small_tile(View a, Matrix<const float> b, Matrix<float> out, At at, size_t k,
                                bool adds) {
  using Vector = Floats<At::kWidth>;
  Vector sums[kRows][At::kCount];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < At::kCount; ++v) {
      sums[row][v] = adds ? at[v].load(out.data + row * out.stride) : Vector{};
    }
  }
  for (size_t i = 0; i < k; ++i) {
    Vector x[At::kCount];
#pragma GCC unroll 4
    for (int v = 0; v < At::kCount; ++v) x[v] = at[v].load(b.data + i * b.stride);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const float factor = a.data[row * a.row + i * a.column];
#pragma GCC unroll 4
      for (int v = 0; v < At::kCount; ++v) sums[row][v] += factor * x[v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < At::kCount; ++v) at[v].store(out.data + row * out.stride, sums[row][v]);
  }
}

void small_multiply(View a, Matrix<const float> b, Matrix<float> out, size_t m, size_t n, size_t k,
                    bool adds) {
  size_t top = 0;
  const auto strips = [&]<int kRows, int kAcross>(size_t end) {
    for (; top + kRows <= end; top += kRows) {
      const View rows = {a.data + top * a.row, a.row, a.column};
      const Matrix<float> to = {out.data + top * out.stride, out.stride};
      for_stripes<kAcross>(n, [&](auto at) __attribute__((always_inline)) {
        small_tile<kRows>(rows, b, to, at, k, adds);
      });
    }
  };
  constexpr int kWidest = kLanes == 16 ? 4 : 2;  // Six rows of so many fill the registers.
  if (n <= kLanes) strips.operator()<8, 1>(m);
  strips.operator()<6, kWidest>(m);
  strips.operator()<4, kWidest>(m);
  strips.operator()<1, kWidest>(m);
}

void transpose(Matrix<const float> from, size_t rows, size_t columns, Matrix<float> to) {
  using Four = Floats<4>;
  const auto lows = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto highs = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  const size_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (size_t top = 0; top < whole_rows; top += 16) {  // So that whole cache lines are written.
    for (size_t left = 0; left < whole_columns; left += 4) {
      for (size_t row = top; row < top + 16 && row < whole_rows; row += 4) {
        const auto x = [&](size_t i) {
          return Columns<4>{left}.load(from.data + (row + i) * from.stride);
        };
        const auto put = [&](size_t i, Four y) {
          Columns<4>{row}.store(to.data + (left + i) * to.stride, y);
        };
        const Four a = lows(x(0), x(2)), b = lows(x(1), x(3)), c = highs(x(0), x(2)),
                   d = highs(x(1), x(3));
        put(0, lows(a, b)), put(1, highs(a, b)), put(2, lows(c, d)), put(3, highs(c, d));
      }
    }
  }
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to.data[column * to.stride + row] = from.data[row * from.stride + column];
    }
  }
}

void add_picks(const Picks* picks, size_t count, Range rows, size_t n, Matrix<const float> from,
               Matrix<float> out) {
  if (n == 1 && !from.data && out.stride == 1) {  // A row's own sum would wait for each term.
    fill(out.data + rows.begin, rows.end - rows.begin, 0);
    for (const Picks* pick = picks; pick < picks + count; ++pick) {
      const auto [values, slots] = *pick;
      for (size_t row = rows.begin; row < rows.end; ++row) out.data[row] += values[slots[row]];
    }
    return;
  }
  for_stripes<kLanes == 16 ? 4 : 8>(n, [=](auto at) __attribute__((always_inline)) {
    for (size_t row = rows.begin; row < rows.end; ++row) {
      Floats<at.kWidth> total[at.kCount];
#pragma GCC unroll 8
      for (int v = 0; v < at.kCount; ++v) {
        total[v] = from.data ? at[v].load(from.data + row * from.stride) : Floats<at.kWidth>{};
      }
      for (size_t i = 0; i < count; ++i) {
        const float* picked = picks[i].from + picks[i].slots[row] * n;
#pragma GCC unroll 8
        for (int v = 0; v < at.kCount; ++v) total[v] += at[v].load(picked);
      }
#pragma GCC unroll 8
      for (int v = 0; v < at.kCount; ++v) at[v].store(out.data + row * out.stride, total[v]);
    }
  });
}

void lay_out_picks(const Picks* picks, size_t count, Range rows, size_t n, Matrix<float> out) {
  with_dim(n, [=](auto dim) {
    for (size_t row = rows.begin; row < rows.end; ++row) {
      for (size_t i = 0; i < count; ++i) {
        const float* picked = picks[i].from + picks[i].slots[row] * size_t{dim};
        float* to = out.data + row * out.stride + i * dim;
        for_columns(dim, [=](auto at) { at.store(to, at.load(picked)); });
      }
    }
  });
}

void picked_fm(const Picks* picks, size_t count, Range rows, size_t n, float* sums, float* out) {
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_columns(n, [=](auto at) {
      Floats<at.kCount> sum = {}, products = {};
      for (size_t i = 0; i < count; ++i) {
        const auto e = at.load(picks[i].from + picks[i].slots[row] * n);
        products += sum * e;
        sum += e;
      }
      at.store(sums + row * n, sum);
      at.store(out + row * n, products + products);
    });
  }
}

void picked_fm_backward(Picks picks, size_t rows, size_t n, const float* sums, const float* grad,
                        float* out) {
  for_columns(n, [=](auto at) {
    for (size_t row = 0; row < rows; ++row) {
      const size_t own = picks.slots[row] * n;
      const auto rest = at.load(sums + row * n) - at.load(picks.from + own);
      at.store(out + own, at.load(out + own) + 2 * at.load(grad + row * n) * rest);
    }
  });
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
