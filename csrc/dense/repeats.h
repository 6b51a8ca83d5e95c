// Layers on the vectors of a batch's distinct bags, which never lay those out row by row.
//
// A row's result depends on no other row. Each backward gives a row for each distinct vector: the
// sum over the rows of the batch that have it.
#pragma once

#include "dense/kernels.h"
#include "lookup/distinct_bags.h"

namespace longtail::dense {

// `data` has `dim` floats for each of the bags, field after field.
struct Repeats {
  const DistinctBags& bags;
  float* data;
  size_t dim;

  float* of(const DistinctBags::Field& field) const { return data + field.first * dim; }
};

// Each row's vectors side by side, or with `summed` their sum.
void expand(const Repeats& vectors, bool summed, Matrix<float> out);
void expand_backward(Matrix<const float> grad, bool summed, const Repeats& out);

// As Kernels::fm. `sums` gets each row's sum of its vectors, which backward needs.
void fm(const Repeats& vectors, float* sums, float* out);
void fm_backward(const Repeats& vectors, const float* sums, const float* grad, float* out);

// Its input is a row's vectors, and then `others`. The weight is outputs x inputs.
struct Linear {
  Repeats vectors;
  Matrix<const float> others, weight;
  size_t other_columns, outputs;

  void forward(const float* bias, Matrix<float> out) const;  // `bias` may be null.
  void backward(Matrix<const float> grad, float* vector_grads, Matrix<float> weight_grad) const;
};

}  // namespace longtail::dense
