// FTRL-Proximal. The state is n, the sum of g^2, and z; the row is a function of those two.
// Settings: lr, l1, l2, initial n, and whether l1 applies to the row as a whole.
#pragma once

#include "kernels/kernels.h"
#include "kernels/reduce.h"

namespace longtail {
namespace {

inline void prepare_ftrl(const double* settings, int64_t, int64_t, float* out) {
  out[0] = 1 / settings[0];
  out[1] = settings[1];
  out[2] = 2 * settings[2];
  out[3] = settings[4];
}

inline void apply_ftrl(const float* coefficients, const float* grad, float* row, float* state,
                       size_t dim) {
  const float per_lr = coefficients[0], l1 = coefficients[1], l2 = coefficients[2];
  float *squares = state, *linear = state + dim;
  for_columns(dim, [=](auto c) {
    const auto g = c.load(grad), n = c.load(squares) + g * g;
    const auto sigma = (sqrt(n) - sqrt(c.load(squares))) * per_lr;
    c.store(linear, c.load(linear) + g - sigma * c.load(row));
    c.store(squares, n);
  });
  const bool grouped = coefficients[3] != 0;
  const float norm = grouped ? __builtin_sqrtf(dot(linear, linear, dim)) : 0;
  const float kept = norm > l1 ? 1 - l1 / norm : 0;
  for_columns(dim, [=](auto c) {
    const auto z = c.load(linear);
    const auto pull = grouped ? 0.0f - z * kept : (z > l1 ? l1 : z < -l1 ? -l1 : z) - z;
    c.store(row, pull / (sqrt(c.load(squares)) * per_lr + l2));
  });
}

constexpr Rule kFtrl = {
    .name = "ftrl",
    .state_name = "ftrl",
    .settings = 5,
    .shape = [](const double* settings) { return StateShape{2, 0, float(settings[3])}; },
    .prepare = prepare_ftrl,
    .apply = apply_ftrl,
    .rates = nullptr,  // The next update would undo a shrink.
};

}  // namespace
}  // namespace longtail
