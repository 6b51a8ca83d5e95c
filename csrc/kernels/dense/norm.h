// Batch normalisation with the activation and the dropout that follow it, forward and backward.
#pragma once

#include "dense/kernels.h"
#include "kernels/dense/elementwise.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

// N columns of one row.
template <int N>
struct Normed {
  using Vector = Floats<N>;

  LONGTAIL_INLINE Normed(const Norm& p, size_t row, Columns<N> at)
      : x(at.load(p.x.data + row * p.x.stride)),
        z((x - at.load(p.mean)) * at.load(p.inverse)),
        weight(at.load(p.weight)),
        gain(Vector{} + p.gain) {
    if (p.draws) {
      typename VectorOf<int16_t, N>::Type drawn;
      __builtin_memcpy(&drawn, p.draws + row * p.columns + at.first, sizeof drawn);
      gain = __builtin_convertvector(drawn, Ints<N>) >= p.lowest_kept ? gain : Vector{};
    }
    if (p.activation == Activation::kDice) {
      open = sigmoid<N>(z);
      y = x * (weight + open * (1 - weight));
    } else {
      y = z * weight + at.load(p.bias);
      if (p.activation == Activation::kRelu) gain = y <= 0 ? Vector{} : gain;
    }
  }

  // The gradients of z (but for batch norm's weight), of the weight, and of x other than through z.
  struct Grads {
    Vector z, weight, x;
  };
  LONGTAIL_INLINE Grads backward(const Norm& p, Vector grad) const {
    const Vector g = grad * gain;
    if (p.activation != Activation::kDice) return {g, g * z, Vector{}};
    const Vector of_weight = g * x * (1 - open);
    return {of_weight * open * (1 - weight), of_weight, g * (weight + open * (1 - weight))};
  }

  Vector x, z, weight, gain, open = Vector{},
                             y;  // z is x standardised. The result is y times gain.
};

void normalize(const Norm& norm, Range rows, float* out) {
  const Norm p = norm;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_columns(p.columns, [=](auto at) __attribute__((always_inline)) {
      const Normed<at.kCount> one(p, row, at);
      at.store(out + row * p.columns, one.y * one.gain);
    });
  }
}

void norm_sums(const Norm& norm, Matrix<const float> grad, Range rows, float* sums) {
  const Norm p = norm;
  float *of_weight = sums + p.columns, *products = of_weight + p.columns;
  fill(sums, kNormSums * p.columns, 0);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_columns(p.columns, [=](auto at) __attribute__((always_inline)) {
      const Normed<at.kCount> one(p, row, at);
      const auto g = one.backward(p, at.load(grad.data + row * grad.stride));
      at.store(sums, at.load(sums) + g.z);
      at.store(of_weight, at.load(of_weight) + g.weight);
      at.store(products, at.load(products) + g.z * one.z);
    });
  }
}

void norm_backward(const Norm& norm, Matrix<const float> grad, const float* means, Range rows,
                   float* out) {
  const Norm p = norm;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for_columns(p.columns, [=](auto at) __attribute__((always_inline)) {
      const Normed<at.kCount> one(p, row, at);
      const auto g = one.backward(p, at.load(grad.data + row * grad.stride));
      auto centred = g.z - at.load(means) - one.z * at.load(means + 2 * p.columns);
      if (p.activation != Activation::kDice) centred *= one.weight;
      at.store(out + row * p.columns, g.x + centred * at.load(p.inverse));
    });
  }
}

}  // namespace
}  // namespace longtail::dense
