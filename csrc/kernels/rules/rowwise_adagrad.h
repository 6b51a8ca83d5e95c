// Adagrad with one accumulator for the row: a += mean(g^2). Settings: as Adagrad's.
#pragma once

#include "kernels/reduce.h"
#include "kernels/rules/adagrad.h"

namespace longtail {
namespace {

inline float rowwise_rate(const float* coefficients, const float* state) {
  return coefficients[0] / (__builtin_sqrtf(*state) + coefficients[1]);
}

inline void apply_rowwise(const float* coefficients, const float* grad, float* row, float* state,
                          size_t dim) {
  *state += dot(grad, grad, dim) / dim;
  const float lr = coefficients[0], divisor = __builtin_sqrtf(*state) + coefficients[1];
  for_columns(dim, [=](auto c) { c.store(row, c.load(row) - lr * (c.load(grad) / divisor)); });
}

constexpr Rule kRowwiseAdagrad = {
    .name = "rowwise_adagrad",
    .state_name = "rowwise_adagrad",
    .settings = 4,
    .shape = [](const double* settings) { return StateShape{0, 1, float(settings[2])}; },
    .prepare = prepare_adagrad,
    .apply = apply_rowwise,
    .rates = [](const float* coefficients, const float* state, float* out,
                size_t dim) { fill(out, dim, rowwise_rate(coefficients, state)); },
};

}  // namespace
}  // namespace longtail
