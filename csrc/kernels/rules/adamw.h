// w *= 1 - lr * decay, then Adam. Settings: Adam's, then the decay.
#pragma once

#include "kernels/rules/adam.h"

namespace longtail {
namespace {

inline void prepare_adamw(const double* settings, int64_t updates, int64_t clock, float* out) {
  prepare_adam(settings, updates, clock, out);
  out[4] = settings[0] * settings[4];
}

inline void apply_adamw(const float* coefficients, const float* grad, float* row, float* state,
                        size_t dim) {
  const float decay = coefficients[4];
  for_columns(dim, [=](auto c) { c.store(row, c.load(row) - decay * c.load(row)); });
  apply_adam(coefficients, grad, row, state, dim);
}

constexpr Rule kAdamW = {
    .name = "adamw",
    .state_name = kAdam.state_name,
    .settings = 5,
    .shape = kAdam.shape,
    .prepare = prepare_adamw,
    .apply = apply_adamw,
    .rates = adam_rates,
};

}  // namespace
}  // namespace longtail
