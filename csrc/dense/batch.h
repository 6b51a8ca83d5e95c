// Operations over a batch of samples, on the allowed threads.
#pragma once

#include <span>

#include "dense/kernels.h"

namespace longtail::dense {

// Each column's mean and biased variance. Needs at least one row.
void moments(Matrix<const float> x, size_t rows, size_t columns, double* mean, double* variance);

void normalize(const Norm& norm, size_t rows, float* y);  // y is contiguous.
// As the kernels of these names.
void norm_sums(const Norm& norm, size_t rows, Matrix<const float> grad, float* sums);
void norm_backward(const Norm& norm, size_t rows, Matrix<const float> grad, const float* means,
                   float* out);

// out[s][i] is the dot product of sample s's vectors places[i] / count and places[i] % count.
// Both throw std::out_of_range for a place that is no pair.
void pair_dots(Vectors vectors, size_t samples, std::span<const int64_t> places, Matrix<float> out);
void pair_dots_backward(Vectors vectors, size_t samples, std::span<const int64_t> places, View grad,
                        float* out);

void fm(Vectors vectors, size_t samples, float* out);
void fm_backward(Vectors vectors, size_t samples, View grad, float* out);

}  // namespace longtail::dense
