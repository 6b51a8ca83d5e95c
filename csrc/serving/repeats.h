// A product that multiplies each distinct vector of a field once, such as a category's.
#pragma once

#include "dense/product.h"

namespace longtail::serving {

// Each row of the product's a is fields of `dim` floats. Where few of a field's vectors repeat, or
// `dim` is 0, this is `weights.multiply`. Otherwise only the order of the sums differs.
void multiply_repeats(const dense::Weights& weights, const dense::Product& product, size_t dim);

}  // namespace longtail::serving
