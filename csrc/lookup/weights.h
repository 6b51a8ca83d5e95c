// The gradient of a lookup's per-sample weights.
#pragma once

#include "lookup/bags.h"

namespace longtail {

// Adds that of one bag's weights to `out`, which parallels the input. dots[i] is the product of
// term i's vector with the bag's gradient.
inline void add_weight_grads(const Bags& bags, size_t bag, Mode mode, const float* dots,
                             float* out) {
  const size_t first = bags.start(bag), end = bags.start(bag + 1);
  float pooled = 0;  // The output's dot product with its gradient.
  for (size_t i = first; i < end; ++i) pooled += bags.scales[i] * dots[i];
  for (size_t i = first; i < end; ++i) {
    float grad = dots[i];
    if (mode != Mode::kSum) {  // The weight is in the divisor too.
      grad -= mode == Mode::kMean ? pooled : pooled * bags.scales[i];
      grad *= bags.factors[bag];
    }
    out[bags.input_position(i)] += grad;
  }
}

}  // namespace longtail
