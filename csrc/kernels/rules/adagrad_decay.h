// Adagrad that forgets: a = max(rate * a, initial a), once for each period of the table's clock,
// at most once an update. A row's last float counts its decays. Settings: lr, initial a, the
// period, the rate.
#pragma once

#include "kernels/rules/adagrad.h"

namespace longtail {
namespace {

inline void prepare_adagrad_decay(const double* settings, int64_t, int64_t clock, float* out) {
  out[0] = settings[0];
  out[1] = 0;
  out[2] = settings[1];
  out[3] = settings[3];
  out[4] = __builtin_floor(clock / settings[2]);
}

inline void apply_adagrad_decay(const float* coefficients, const float* grad, float* row,
                                float* state, size_t dim) {
  const float floor = coefficients[2], rate = coefficients[3], periods = coefficients[4];
  if (periods > state[dim]) {
    state[dim] += 1;
    for_columns(dim, [=](auto c) {
      const auto decayed = c.load(state) * rate;
      c.store(state, decayed > floor ? decayed : floor);
    });
  }
  apply_adagrad(coefficients, grad, row, state, dim);
}

constexpr Rule kAdagradDecay = {
    .name = "adagrad_decay",
    .state_name = "adagrad_decay",
    .settings = 4,
    .shape = [](const double* settings) { return StateShape{1, 1, float(settings[1])}; },
    .prepare = prepare_adagrad_decay,
    .apply = apply_adagrad_decay,
    .rates = adagrad_rates,
};

}  // namespace
}  // namespace longtail
