// Lazy Adam, as torch.optim.SparseAdam. Settings: lr, beta1, beta2, eps.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

inline void prepare_adam(const double* settings, int64_t updates, int64_t, float* out) {
  const double lr = settings[0], beta1 = settings[1], beta2 = settings[2];
  out[0] =
      lr * __builtin_sqrt(1 - __builtin_pow(beta2, updates)) / (1 - __builtin_pow(beta1, updates));
  out[1] = 1 - beta1;
  out[2] = 1 - beta2;
  out[3] = settings[3];
}

inline void apply_adam(const float* coefficients, const float* grad, float* row, float* state,
                       size_t dim) {
  const float step = coefficients[0], rate1 = coefficients[1], rate2 = coefficients[2],
              eps = coefficients[3];
  float *first = state, *second = state + dim;
  for_columns(dim, [=](auto c) {
    const auto g = c.load(grad);
    const auto m = c.load(first) + (g - c.load(first)) * rate1;
    const auto v = c.load(second) + (g * g - c.load(second)) * rate2;
    c.store(first, m);
    c.store(second, v);
    c.store(row, c.load(row) - step * (m / (sqrt(v) + eps)));
  });
}

inline void adam_rates(const float* coefficients, const float* state, float* out, size_t dim) {
  const float step = coefficients[0], eps = coefficients[3];
  for_columns(dim, [=](auto c) { c.store(out, step / (sqrt(c.load(state + dim)) + eps)); });
}

constexpr Rule kAdam = {
    .name = "adam",
    .state_name = "adam",
    .settings = 4,
    .shape = [](const double*) { return StateShape{2, 0, 0}; },
    .prepare = prepare_adam,
    .apply = apply_adam,
    .rates = adam_rates,
};

}  // namespace
}  // namespace longtail
