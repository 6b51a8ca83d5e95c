// Piecewise quintics and their derivatives, in float and in double.
#pragma once

#include "kernels/simd.h"
#include "tabulated/kernels.h"

namespace longtail::tabulated {
namespace {

constexpr size_t kBlock = 64;

template <class T>
constexpr size_t kWide = kLanes * sizeof(float) / sizeof(T);

// N adjacent columns, as `Columns` is for floats alone.
template <class T, size_t N>
struct Lanes {
  using Vector = typename VectorOf<T, N>::Type;
  size_t first;

  LONGTAIL_INLINE Vector load(const T* row) const {
    Vector x;
    __builtin_memcpy(&x, row + first, sizeof x);
    return x;
  }
  LONGTAIL_INLINE void store(T* row, Vector x) const {
    __builtin_memcpy(row + first, &x, sizeof x);
  }
};

template <class T, size_t N = kWide<T>, class Body>
LONGTAIL_INLINE void for_lanes(size_t width, const Body& body, size_t first = 0) {
  for (; first + N <= width; first += N) body(Lanes<T, N>{first});
  if constexpr (N > 1) {
    if (first < width) for_lanes<T, N / 2>(width, body, first);
  }
}

// Comparing with the knots themselves, where a division could round into the wrong piece, also
// lets them be uneven. The searches advance together and never branch, so their loads overlap.
template <class T>
LONGTAIL_INLINE void locate(const Pieces<T>& pieces, const T* x, size_t n, uint32_t* found) {
  for (size_t i = 0; i < n; ++i) found[i] = 0;
  for (size_t left = pieces.count - 1; left > 1;) {
    const uint32_t half = static_cast<uint32_t>(left / 2);
    const T* ahead = pieces.origins + half;
    for (size_t i = 0; i < n; ++i) found[i] += half & -uint32_t{ahead[found[i]] <= x[i]};
    left -= half;
  }
  const T high = pieces.origins[pieces.count - 1];
  for (size_t i = 0; i < n; ++i) found[i] += x[i] > high;
}

// What multiplies each of a piece's coefficients, for the derivative of this order at x.
template <class T, class Order>
LONGTAIL_INLINE void basis(const Pieces<T>& pieces, size_t piece, T x, Order order, T* factors) {
  const T past = x - pieces.origins[piece];
  if (piece - 1 >= pieces.count - 2) [[unlikely]] {  // A line, and where NaN comes.
    for (size_t p = 0; p < kTerms; ++p) factors[p] = x != x ? x : p == order && p < 2;
    if (order == 0) factors[1] = past;
    return;
  }
  const T scale = 1 / (pieces.origins[piece + 1] - pieces.origins[piece]), u = past * scale;
  factors[0] = 1;
  for (size_t p = 1; p < kTerms; ++p) factors[p] = factors[p - 1] * u;
  for (size_t taken = 0; taken < order; ++taken) {
    for (size_t p = kTerms - 1; p > 0; --p) factors[p] = factors[p - 1] * scale * static_cast<T>(p);
    factors[0] = 0;
  }
}

template <class T, class Order>
LONGTAIL_INLINE void evaluate_block(const Pieces<T> pieces, Order order, const T* x, size_t n,
                                    T* out, size_t out_stride) {
  uint32_t found[kBlock];
  T factors[kBlock][kTerms];
  locate(pieces, x, n, found);
  for (size_t i = 0; i < n; ++i) basis(pieces, found[i], x[i], order, factors[i]);
  const size_t width = pieces.width;
  for (size_t i = 0; i < n; ++i) {
    const T* a = pieces.coefficients + found[i] * kTerms * width;
    const auto [f0, f1, f2, f3, f4, f5] = factors[i];
    T* row = out + i * out_stride;
    for_lanes<T>(width, [=, f0 = f0, f1 = f1, f2 = f2, f3 = f3, f4 = f4, f5 = f5](auto lanes) {
      // The small terms first, so that they are not rounded away one at a time.
      auto sum = f5 * lanes.load(a + 5 * width);
      sum += f4 * lanes.load(a + 4 * width);
      sum += f3 * lanes.load(a + 3 * width);
      sum += f2 * lanes.load(a + 2 * width);
      sum += f1 * lanes.load(a + width);
      lanes.store(row, sum + f0 * lanes.load(a));
    });
  }
}

template <class T>
void evaluate(const Pieces<T>& pieces, size_t order, const T* x, size_t x_stride, size_t n, T* out,
              size_t out_stride) {
  for (size_t first = 0; first < n; first += kBlock) {
    const size_t count = n - first < kBlock ? n - first : kBlock;
    T points[kBlock];
    for (size_t i = 0; i < count; ++i) points[i] = x[(first + i) * x_stride];
    T* rows = out + first * out_stride;
    if (order == 0) {
      evaluate_block(pieces, FixedDim<0>{}, points, count, rows, out_stride);
    } else {
      evaluate_block(pieces, order, points, count, rows, out_stride);
    }
  }
}

// Calls body(first, FixedDim<count>) on groups of channels, which share each load of a row.
template <class Body>
LONGTAIL_INLINE void for_channels(size_t channels, const Body& body) {
  size_t first = 0;
  for (; first + 4 <= channels; first += 4) body(first, FixedDim<4>{});
  for (; first < channels; ++first) body(first, FixedDim<1>{});
}

template <class T>
void accumulate(const T* weights, const T* rows, size_t n, size_t channels, size_t width, T* sums) {
  for_channels(channels, [=]<size_t kCount>(size_t first, FixedDim<kCount>) {
    for_lanes<T>(width, [=](auto lanes) {
      typename decltype(lanes)::Vector sum[kCount];
      for (size_t c = 0; c < kCount; ++c) sum[c] = lanes.load(sums + (first + c) * width);
      for (size_t i = 0; i < n; ++i) {
        const auto row = lanes.load(rows + i * width);
        for (size_t c = 0; c < kCount; ++c) sum[c] += weights[i * channels + first + c] * row;
      }
      for (size_t c = 0; c < kCount; ++c) lanes.store(sums + (first + c) * width, sum[c]);
    });
  });
}

template <class T, size_t N>
LONGTAIL_INLINE T sum_of_lanes(const T* values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    T halved[N / 2];
    const Lanes<T, N / 2> low{0}, high{N / 2};
    low.store(halved, low.load(values) + high.load(values));
    return sum_of_lanes<T, N / 2>(halved);
  }
}

template <class T>
void dots(const T* rows, const T* others, size_t n, size_t channels, size_t width, T* out) {
  using Wide = Lanes<T, kWide<T>>;
  for_channels(channels, [=]<size_t kCount>(size_t first, FixedDim<kCount>) {
    const T* group = others + first * width;
    for (size_t i = 0; i < n; ++i) {
      const T* row = rows + i * width;
      typename Wide::Vector sum[kCount] = {};
      Wide lanes{0};
      for (; lanes.first + kWide<T> <= width; lanes.first += kWide<T>) {
        const auto values = lanes.load(row);
        for (size_t c = 0; c < kCount; ++c) sum[c] += values * lanes.load(group + c * width);
      }
      for (size_t c = 0; c < kCount; ++c) {
        T parts[kWide<T>];
        Wide{0}.store(parts, sum[c]);
        T total = sum_of_lanes<T, kWide<T>>(parts);
        for (size_t k = lanes.first; k < width; ++k) total += row[k] * group[c * width + k];
        out[i * channels + first + c] = total;
      }
    }
  });
}

constexpr Kernels kKernels = {
    .floats = {evaluate<float>, accumulate<float>, dots<float>},
    .doubles = {evaluate<double>, accumulate<double>, dots<double>},
};

}  // namespace
}  // namespace longtail::tabulated
