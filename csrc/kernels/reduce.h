// Reductions across the columns of a row.
#pragma once

#include "kernels/simd.h"

namespace longtail {
namespace {

// Column c always adds to partial sum c % 16, whatever the vector width.
inline float dot(const float* a, const float* b, size_t n) {
  float partial[16] = {};
  for_columns(n, [&]<int N>(Columns<N> c) {
    const Columns<N> lanes{c.first % 16};
    lanes.store(partial, lanes.load(partial) + c.load(a) * c.load(b));
  });
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial[i] += partial[i + half];
  }
  return partial[0];
}

// Magnitudes order as their bits do, with infinity and then NaN at the top.
inline float max_abs(const float* values, size_t n) {
  int32_t largest = 0;
  for (size_t i = 0; i < n; ++i) {
    const int32_t magnitude = bits_as<int32_t>(values[i]) & INT32_MAX;
    largest = magnitude > largest ? magnitude : largest;
  }
  return bits_as<float>(largest);
}

}  // namespace
}  // namespace longtail
