// v += (1 - beta2)(g^2 - v); m = beta1 * m + lr * g / sqrt(v + eps); w -= m. Settings: as Adam's.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

inline void prepare_rmsprop(const double* settings, int64_t, int64_t, float* out) {
  out[0] = settings[0];
  out[1] = settings[1];
  out[2] = 1 - settings[2];
  out[3] = settings[3];
}

inline void apply_rmsprop(const float* coefficients, const float* grad, float* row, float* state,
                          size_t dim) {
  const float lr = coefficients[0], beta1 = coefficients[1], rate2 = coefficients[2],
              eps = coefficients[3];
  float *first = state, *second = state + dim;
  for_columns(dim, [=](auto c) {
    const auto g = c.load(grad);
    const auto v = c.load(second) + (g * g - c.load(second)) * rate2;
    const auto m = beta1 * c.load(first) + lr * (g / sqrt(v + eps));
    c.store(first, m);
    c.store(second, v);
    c.store(row, c.load(row) - m);
  });
}

inline void rmsprop_rates(const float* coefficients, const float* state, float* out, size_t dim) {
  const float lr = coefficients[0], eps = coefficients[3];
  for_columns(dim, [=](auto c) { c.store(out, lr / sqrt(c.load(state + dim) + eps)); });
}

constexpr Rule kRmsprop = {
    .name = "rmsprop",
    .state_name = "rmsprop",
    .settings = 4,
    .shape = [](const double*) { return StateShape{2, 0, 0}; },
    .prepare = prepare_rmsprop,
    .apply = apply_rmsprop,
    .rates = rmsprop_rates,
};

}  // namespace
}  // namespace longtail
