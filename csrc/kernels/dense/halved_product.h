// The product with its factors rounded to bfloat16, and its sums in float32, for AVX-512 BF16.
//
// A word holds two neighbours along the inner dimension, and takes a float's place in the packed
// layouts. Factors are rounded as they are packed, so no matrix is ever stored in bfloat16.
#pragma once

#include "kernels/dense/product.h"
#include "kernels/dense/repeats.h"

namespace longtail::dense {
namespace {

#if defined(__AVX512BW__)

constexpr size_t kWordsAcross = kStripsInTask * kStrip;  // Of a transposed a, once it is packed.

struct InPairs : InFloats {
  static LONGTAIL_INLINE Floats<16> add(Floats<16> sum, float a, Floats<16> b) {
    return add_pair_products(sum, bits_as<Floats<16>>(Words<16>{} + bits_as<uint32_t>(a)), b);
  }
};

// Pairs the neighbours within each of some rows of k floats.
void pair_along(Matrix<const float> from, size_t rows, size_t k, Matrix<float> to) {
  for (; rows > 0; --rows, from.data += from.stride, to.data += to.stride) {
    for (size_t i = 0; i < k; i += 32) {
      const size_t left = k - i;
      const auto words = halved(load_first(from.data + i, left),
                                load_first(from.data + i + 16, left - least(left, 16)));
      store_first(to.data + i / 2, words, (left + 1) / 2);
    }
  }
}

// Pairs each even one of k rows with the next, into groups of kWidth columns padded with zeros.
template <size_t kWidth>
void pair_across(Matrix<const float> from, size_t k, size_t n, float* out, size_t stride) {
  for (size_t row = 0; row < k; row += 2) {
    const float *upper = from.data + row * from.stride, *lower = upper + from.stride;
    for (size_t column = 0; column < (n + kWidth - 1) / kWidth * kWidth; column += 16) {
      const size_t left = n - least(n, column);
      __builtin_prefetch(upper + 8 * from.stride + column);
      __builtin_prefetch(lower + 8 * from.stride + column);
      const auto both = halved(load_first(upper + column, left),
                               load_first(lower + column, row + 1 < k ? left : 0));
      Columns<16>{column % kWidth}.store(out + column / kWidth * stride + row / 2 * kWidth,
                                         interleaved(both));
    }
  }
}

void pack_halved(View b, size_t k, size_t n, float* panels, size_t stride) {
  if (b.column == 1) return pair_across<kPanel>({b.data, b.row}, k, n, panels, stride);
  constexpr size_t kWords = 64;
  for (size_t left = 0; left < n; left += kPanel, panels += stride) {
    float words[kPanel * kWords] = {};
    for (size_t top = 0; top < k; top += 2 * kWords) {
      const size_t depth = least(2 * kWords, k - top);
      pair_along({b.data + left * b.column + top, b.column}, least(kPanel, n - left), depth,
                 {words, kWords});
      transpose({words, kWords}, kPanel, (depth + 1) / 2, {panels + top / 2 * kPanel, kPanel});
    }
  }
}

void multiply_halved(const Product& p, Panels panels, Range rows, Range columns, Range inner,
                     float* scratch) {
  const size_t k = inner.end - inner.begin, words = (k + 1) / 2, m = rows.end - rows.begin;
  const float* a = p.a.data + inner.begin * p.a.column + rows.begin * p.a.row;
  const bool along = p.a.column == 1;
  if (!along) pair_across<kWordsAcross>({a, p.a.column}, k, m, scratch, 0);
  const size_t cached = (kCachedFloats / (words + 1) / kPanel + 1) * kPanel;
  for (size_t left = columns.begin; left < columns.end; left += cached) {
    const Range block = {left, least(columns.end, left + cached)};
    for (size_t top = 0; top < m; top += kStrip) {
      const size_t height = least(kStrip, m - top), row = rows.begin + top;
      const float* strip[kStrip] = {scratch + top};
      if (!along) {
        multiply_strip<kWordsAcross, InPairs>(p, strip, panels, row, height, block, inner, words);
        continue;
      }
      if (left == columns.begin) {
        pair_along({a + top * p.a.row, p.a.row}, height, k, {scratch + top * words, words});
        for (size_t i = kStrip; i < 2 * kStrip; ++i) {
          prefetch(a + (top + i) * p.a.row, k * sizeof(float));
        }
      }
      for (size_t i = 0; i < kStrip; ++i) strip[i] = scratch + (top + least(i, height - 1)) * words;
      multiply_strip<1, InPairs>(p, strip, panels, row, height, block, inner, words);
    }
  }
}

constexpr Multiplier kHalvedProduct = {kPanel, 2, pack_halved, multiply_halved};
#else
constexpr Multiplier kHalvedProduct = {};
#endif

}  // namespace
}  // namespace longtail::dense
