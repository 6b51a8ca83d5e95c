// The product with its factors rounded to bytes, and its sums in int32, for AVX-512 VNNI.
//
// A word holds four neighbours along the inner dimension, which is one stretch. A column of b is
// scale * q, with q from -127 to 127, and a row of a is low + step * u, with u from 0 to 255. So no
// row affects another. A packed row ends with its step and low, and a panel with its scales and
// sums.
#pragma once

#include "kernels/dense/product.h"

namespace longtail::dense {
namespace {

#if defined(__AVX512BW__)

constexpr size_t kWordsAfter = 4;  // Room for those two, and for the last vector's spare bytes.

struct InBytes {
  static LONGTAIL_INLINE Floats<16> add(Floats<16> sum, float a, Floats<16> b) {
    return add_byte_products(sum, Words<16>{} + bits_as<uint32_t>(a), b);
  }
  static LONGTAIL_INLINE Floats<16> total(Floats<16> sum, const float* a, const float* b) {
    const Floats<16> scales = Columns<16>{0}.load(b), sums = Columns<16>{kPanel}.load(b);
    return __builtin_convertvector(bits_as<Ints<16>>(sum), Floats<16>) * scales * a[0] +
           sums * a[1];
  }
};

void pack_bytes(View b, size_t k, size_t n, float* panels, size_t stride) {
  const size_t words = (k + 3) / 4;
  fill(panels, (n + kPanel - 1) / kPanel * stride, 0);
  for (size_t column = 0; column < n; ++column) {
    const float* from = b.data + column * b.column;
    float* to = panels + column / kPanel * stride + column % kPanel;
    float largest = 0, spoiled = 0;
    for (size_t i = 0; i < k; ++i) {
      const float size = __builtin_fabsf(from[i * b.row]);
      largest = size > largest ? size : largest;
      spoiled += size * 0;
    }
    const float scale = largest / 127 + spoiled;
    int32_t sum = 0;
    for (size_t i = 0; i < k && scale >= __FLT_MIN__; ++i) {
      const auto steps = static_cast<int8_t>(__builtin_rintf(from[i * b.row] / scale));
      reinterpret_cast<int8_t*>(to + i / 4 * kPanel)[i % 4] = steps;
      sum += steps;
    }
    to[words * kPanel] = scale;
    to[(words + 1) * kPanel] = scale * sum;
  }
}

// A row that is not finite gets a step of NaN.
void round_row(const float* from, size_t k, float* to) {
  Floats<16> lows = {}, highs = {}, spoiled = {};
  for (size_t i = 0; i < k; i += 16) {
    const Floats<16> x = load_first(from + i, k - i);
    lows = x < lows ? x : lows;
    highs = x > highs ? x : highs;
    spoiled += x * 0;
  }
  const float low = -largest_lane(-lows), step = (largest_lane(highs) - low) / 255;
  const float inverse = step >= __FLT_MIN__ ? 1 / step : 0;
  for (size_t i = 0; i < k; i += 16) {
    store_bytes(to + i / 4, (load_first(from + i, k - i) - low) * inverse);
  }
  to[(k + 3) / 4] = has_nan(spoiled) ? __builtin_nanf("") : step;
  to[(k + 3) / 4 + 1] = low;
}

// The rows of a must be contiguous.
void multiply_bytes(const Product& p, Panels panels, Range rows, Range columns, Range inner,
                    float* scratch) {
  const size_t words = (p.k + 3) / 4, stride = words + kWordsAfter, m = rows.end - rows.begin;
  for (size_t i = 0; i < m; ++i) {
    round_row(p.a.data + (rows.begin + i) * p.a.row, p.k, scratch + i * stride);
  }
  const size_t cached = (kCachedFloats / (words + 1) / kPanel + 1) * kPanel;
  for (size_t left = columns.begin; left < columns.end; left += cached) {
    const Range block = {left, least(columns.end, left + cached)};
    for (size_t top = 0; top < m; top += kStrip) {
      const size_t height = least(kStrip, m - top);
      const float* strip[kStrip];
      for (size_t i = 0; i < kStrip; ++i)
        strip[i] = scratch + (top + least(i, height - 1)) * stride;
      multiply_strip<1, InBytes>(p, strip, panels, rows.begin + top, height, block, inner, words);
    }
  }
}

constexpr Multiplier kByteProduct = {kPanel, 4, pack_bytes, multiply_bytes, kWordsAfter};
#else
constexpr Multiplier kByteProduct = {};
#endif

}  // namespace
}  // namespace longtail::dense
