// Inner products of one query with many rows.
#pragma once

#include "kernels/simd.h"

namespace longtail {
namespace {

// Column c adds to partial sum c % 16, whatever the vector width, and the last few come after.
template <class Cell, class Dim, class Load>
LONGTAIL_INLINE float inner_product(const Cell* row, const float* query, Dim dim,
                                    const Load& load) {
  Floats<kLanes> partial[16 / kLanes] = {};
  size_t c = 0;
  for (; c + 16 <= dim; c += 16) {
    for (int v = 0; v < 16 / kLanes; ++v) {
      partial[v] += load(row + c + v * kLanes) * Columns<kLanes>{c + v * kLanes}.load(query);
    }
  }
  Floats<4> quarters[4];
  __builtin_memcpy(quarters, partial, sizeof quarters);
  const Floats<4> four = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; c < dim; ++c) sum += row[c] * query[c];
  return sum;
}

inline void score_floats(const float* rows, size_t n, const float* query, size_t width,
                         float* out) {
  const auto load = [](const float* cells) { return Columns<kLanes>{0}.load(cells); };
  with_dim(width, [&](auto dim) {
    for (size_t i = 0; i < n; ++i) out[i] = inner_product(rows + i * dim, query, dim, load);
  });
}

inline void score_bytes(const int8_t* rows, size_t n, const float* query, size_t width,
                        float* out) {
  const auto load = [](const int8_t* cells) { return load_bytes(cells); };
  with_dim(width, [&](auto dim) {
    for (size_t i = 0; i < n; ++i, rows += dim + sizeof(float)) {
      float scale;
      __builtin_memcpy(&scale, rows + dim, sizeof scale);
      out[i] = inner_product(rows, query, dim, load) * scale;
    }
  });
}

}  // namespace
}  // namespace longtail
