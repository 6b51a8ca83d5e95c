// a += g^2; w -= lr * g / (sqrt(a) + eps). Settings: lr, lr_decay, initial a, eps.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

inline void prepare_adagrad(const double* settings, int64_t updates, int64_t, float* out) {
  out[0] = settings[0] / (1 + (updates - 1) * settings[1]);
  out[1] = settings[3];
}

inline void apply_adagrad(const float* coefficients, const float* grad, float* row, float* state,
                          size_t dim) {
  const float lr = coefficients[0], eps = coefficients[1];
  for_columns(dim, [=](auto c) {
    const auto g = c.load(grad);
    const auto a = c.load(state) + g * g;
    c.store(state, a);
    c.store(row, c.load(row) - lr * (g / (sqrt(a) + eps)));
  });
}

inline void adagrad_rates(const float* coefficients, const float* state, float* out, size_t dim) {
  const float lr = coefficients[0], eps = coefficients[1];
  for_columns(dim, [=](auto c) { c.store(out, lr / (sqrt(c.load(state)) + eps)); });
}

constexpr Rule kAdagrad = {
    .name = "adagrad",
    .state_name = "adagrad",
    .settings = 4,
    .shape = [](const double* settings) { return StateShape{1, 0, float(settings[2])}; },
    .prepare = prepare_adagrad,
    .apply = apply_adagrad,
    .rates = adagrad_rates,
};

}  // namespace
}  // namespace longtail
