// Interactions among the vectors of one sample: DLRM's dot products and the FM term.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

// out = a b for small matrices. With kLower, only the lower triangle of `out` is sure to be set.
template <bool kLower>
__attribute__((noinline)) void small_product(Matrix<const float> a, Matrix<const float> b,
                                             Matrix<float> out, size_t m, size_t n, size_t k) {
  constexpr size_t kRows = 8;
  for (size_t top = 0; top < m; top += kRows) {
    size_t rows[kRows];
    const float* left[kRows];
    for (size_t i = 0; i < kRows; ++i) {
      rows[i] = top + i < m ? top + i : m - 1;
      left[i] = a.data + rows[i] * a.stride;
    }
    const size_t width = kLower ? (rows[kRows - 1] / kLanes + 1) * kLanes : n;
    for_columns(width, [&](auto at) __attribute__((always_inline)) {
      Floats<at.kCount> sums[kRows] = {};
      for (size_t j = 0; j < k; ++j) {
        const auto x = at.load(b.data + j * b.stride);
#pragma GCC unroll 8
        for (size_t i = 0; i < kRows; ++i) sums[i] += left[i][j] * x;
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kRows; ++i) at.store(out.data + rows[i] * out.stride, sums[i]);
    });
  }
}

void pair_dots(Vectors v, Pairs pairs, Matrix<float> out, Range samples, float* scratch) {
  const size_t stride = padded(v.count);
  float *square = scratch, *transposed = scratch + v.count * stride;
  fill(transposed, v.dim * stride, 0);
  with_dim(v.dim, [&](auto dim) {
    for (size_t sample = samples.begin; sample < samples.end; ++sample) {
      const float* x = v.data + sample * v.count * dim;
      for (size_t i = 0; i < v.count; ++i) {
        for (size_t j = 0; j < dim; ++j) transposed[j * stride + i] = x[i * dim + j];
      }
      small_product<true>({x, dim}, {transposed, stride}, {square, stride}, v.count, stride, dim);
      float* dots = out.data + sample * out.stride;
#pragma GCC unroll 4
      for (size_t i = 0; i < pairs.size; ++i) dots[i] = square[pairs.lower[i]];
    }
  });
}

void pair_dots_backward(Vectors v, Pairs pairs, View grad, float* out, Range samples,
                        float* scratch) {
  const size_t stride = padded(v.count), size = v.count * v.dim;
  for (size_t sample = samples.begin; sample < samples.end; ++sample) {
    fill(scratch, v.count * stride, 0);
    for (size_t i = 0; i < pairs.size; ++i) {
      const float g = grad.data[sample * grad.row + i * grad.column];
      scratch[pairs.lower[i]] += g;
      scratch[pairs.upper[i]] += g;
    }
    small_product<false>({scratch, stride}, {v.data + sample * size, v.dim},
                         {out + sample * size, v.dim}, v.count, v.dim, v.count);
  }
}

void fm(Vectors v, float* out, Range samples) {
  for (size_t sample = samples.begin; sample < samples.end; ++sample) {
    const float* x = v.data + sample * v.count * v.dim;
    for_columns(v.dim, [&](auto at) {
      // Twice the sum of each vector's product with those before it: no large terms cancel.
      Floats<at.kCount> sum = {}, products = {};
      for (size_t i = 0; i < v.count; ++i) {
        const auto e = at.load(x + i * v.dim);
        products += sum * e;
        sum += e;
      }
      at.store(out + sample * v.dim, products + products);
    });
  }
}

void fm_backward(Vectors v, const float* grad, float* out, Range samples) {
  for (size_t sample = samples.begin; sample < samples.end; ++sample) {
    const size_t start = sample * v.count * v.dim;
    for_columns(v.dim, [&](auto at) {
      Floats<at.kCount> sum = {};
      for (size_t i = 0; i < v.count; ++i) sum += at.load(v.data + start + i * v.dim);
      const auto twice = 2 * at.load(grad + sample * v.dim);
      for (size_t i = 0; i < v.count; ++i) {
        at.store(out + start + i * v.dim, twice * (sum - at.load(v.data + start + i * v.dim)));
      }
    });
  }
}

}  // namespace
}  // namespace longtail::dense
