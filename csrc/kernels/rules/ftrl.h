// FTRL-Proximal. The state is n, the sum of g^2, and u, the part of z that l1 has cancelled. The
// row stands for the rest: z = u - w * d, where d = sqrt(n) / lr + 2 * l2. So z starts from the
// row, and follows it through an upsert or a change of lr.
// Settings: lr, l1, l2, initial n, and whether l1 applies to the row as a whole.
#pragma once

#include "kernels/kernels.h"
#include "kernels/reduce.h"

namespace longtail {
namespace {

inline void prepare_ftrl(const double* settings, int64_t, int64_t, float* out) {
  out[0] = 1 / (settings[0] > 1e-15 ? settings[0] : 1e-15);
  out[1] = settings[1];
  out[2] = 2 * settings[2];
  out[3] = settings[4];
  out[4] = settings[0] > 0;
}

inline void apply_ftrl(const float* coefficients, const float* grad, float* row, float* state,
                       size_t dim) {
  const float per_lr = coefficients[0], l1 = coefficients[1], l2 = coefficients[2];
  const bool grouped = coefficients[3] != 0, moves = coefficients[4] != 0;
  float *squares = state, *cancelled = state + dim;
  // The new z waits in the place of u.
  for_columns(dim, [=](auto c) {
    const auto g = c.load(grad), w = c.load(row), n = c.load(squares) + g * g;
    c.store(squares, n);
    if (moves) c.store(cancelled, c.load(cancelled) + g - w * (sqrt(n) * per_lr + l2));
  });
  if (!moves) return;
  const float norm = grouped ? __builtin_sqrtf(dot(cancelled, cancelled, dim)) : 0;
  const float share = norm > l1 ? l1 / norm : l1 > 0;
  for_columns(dim, [=](auto c) {
    const auto z = c.load(cancelled);
    const auto u = grouped ? z * share : z > l1 ? l1 : z < -l1 ? -l1 : z;
    c.store(cancelled, u);
    c.store(row, (u - z) / (sqrt(c.load(squares)) * per_lr + l2));
  });
}

constexpr Rule kFtrl = {
    .name = "ftrl",
    .state_name = "ftrl",
    .settings = 5,
    .shape = [](const double* settings) { return StateShape{2, 0, float(settings[3])}; },
    .prepare = prepare_ftrl,
    .apply = apply_ftrl,
    .rates = nullptr,  // It has l2 instead of shrink.
};

}  // namespace
}  // namespace longtail
