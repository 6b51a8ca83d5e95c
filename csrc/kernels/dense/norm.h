// Batch normalisation with the ReLU and the dropout that follow it, forward and backward.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

void normalize(const Norm& norm, const int16_t* draws, int16_t lowest_kept, Range rows,
               float* out) {
  const Norm p = norm;
  const size_t n = p.columns;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_columns(n, [=](auto at) __attribute__((always_inline)) {
      using Vector = Floats<at.kCount>;
      const Vector centred = at.load(p.x.data + row * p.x.stride) - at.load(p.mean);
      Vector y = centred * at.load(p.inverse) * at.load(p.weight) + at.load(p.bias);
      if (p.relu) y = y < 0 ? Vector{} : y;
      if (draws) {
        typename VectorOf<int16_t, at.kCount>::Type drawn;
        __builtin_memcpy(&drawn, draws + row * n + at.first, sizeof drawn);
        const auto kept = __builtin_convertvector(drawn, Ints<at.kCount>) >= lowest_kept;
        y *= kept ? Vector{} + p.gain : Vector{};
      }
      at.store(out + row * n, y);
    });
  }
}

// Calls body(columns, the gradient before the ReLU, x standardised) for one row.
template <class Body>
LONGTAIL_INLINE void for_gradients(const Norm& p, const float* y, Matrix<const float> grad,
                                   size_t row, const Body& body) {
  for_columns(p.columns, [&](auto at) __attribute__((always_inline)) {
    auto g = at.load(grad.data + row * grad.stride);
    if (p.relu) g = at.load(y + row * p.columns) > 0 ? g * p.gain : decltype(g){};
    body(at, g, (at.load(p.x.data + row * p.x.stride) - at.load(p.mean)) * at.load(p.inverse));
  });
}

void norm_sums(const Norm& norm, const float* y, Matrix<const float> grad, Range rows,
               float* sums) {
  const Norm p = norm;
  float* products = sums + p.columns;
  fill(sums, 2 * p.columns, 0);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_gradients(p, y, grad, row, [=](auto at, auto g, auto x) __attribute__((always_inline)) {
      at.store(sums, at.load(sums) + g);
      at.store(products, at.load(products) + g * x);
    });
  }
}

void norm_backward(const Norm& norm, const float* y, Matrix<const float> grad, const float* means,
                   Range rows, float* out) {
  const Norm p = norm;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_gradients(p, y, grad, row, [=](auto at, auto g, auto x) __attribute__((always_inline)) {
      const auto centred = g - at.load(means) - x * at.load(means + p.columns);
      at.store(out + row * p.columns, centred * at.load(p.weight) * at.load(p.inverse));
    });
  }
}

}  // namespace
}  // namespace longtail::dense
