// w -= lr * g. Settings: lr.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

constexpr Rule kSgd = {
    .name = "sgd",
    .state_name = "",
    .settings = 1,
    .shape = [](const double*) { return StateShape{0, 0, 0}; },
    .prepare = [](const double* settings, int64_t, int64_t, float* out) { out[0] = settings[0]; },
    .apply =
        [](const float* coefficients, const float* grad, float* row, float*, size_t dim) {
          const float lr = coefficients[0];
          for_columns(dim, [=](auto c) { c.store(row, c.load(row) - lr * c.load(grad)); });
        },
    .rates = [](const float* lr, const float*, float* out, size_t dim) { fill(out, dim, *lr); },
};

}  // namespace
}  // namespace longtail
