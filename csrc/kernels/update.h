// The step's inner loop: what all update rules have in common.
#pragma once

#include "kernels/segments.h"

namespace longtail {
namespace {

inline void update(const Update& shared, float* scratch, size_t begin, size_t end) {
  const Update u = shared;  // A copy, so that stores to rows cannot be taken to alias it.
  const auto apply = u.rule->apply;
  const bool adjust = u.grad_scale != 1.0f || u.weight_decay != 0.0f;
  with_dim(u.dim, [&](auto dim) {
    const size_t ahead = rows_ahead(dim) / 2;
    const auto source = [&](uint32_t i) { return u.grads + size_t{i} * dim; };
    for (size_t k = begin; k < end; ++k) {
      if (k + ahead < end && u.rows[k + ahead] != kNoRow) {
        const size_t next = u.rows[k + ahead];
        prefetch<true>(u.values + next * dim, dim * sizeof(float));
        prefetch<true>(u.states + next * u.state_width, u.state_width * sizeof(float));
        prefetch<true>(u.usage + next, sizeof(Usage));
      }
      const size_t r = u.rows[k];
      if (r == kNoRow) continue;
      const float* grad = scratch;
      if (u.terms.sources) {
        sum_terms(
            u.terms, u.terms.starts[k], u.terms.starts[k + 1], dim, source, [](size_t) {}, scratch);
      } else {
        grad = source(k);
      }
      float* row = u.values + r * dim;
      if (adjust) {
        for_columns(dim, [&](auto c) {
          c.store(scratch, c.load(grad) * u.grad_scale + c.load(row) * u.weight_decay);
        });
        grad = scratch;
      }
      apply(shared.coefficients, grad, row, u.states + r * u.state_width, dim);
      u.usage[r] = {u.usage[r].count + u.counts[k], u.clock};
    }
  });
}

}  // namespace
}  // namespace longtail
