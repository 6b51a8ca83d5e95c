// Whole batches through a tabulated net G. T is float or double, and no result depends on the
// number of threads.
//
// `pool` and `project` are each other's transpose, and take any derivative of G. So the two make
// up the gradient of either, to any order.
#pragma once

#include <cstdint>
#include <span>

#include "tabulated/kernels.h"

namespace longtail::tabulated {

// x (n, columns) to out (n, columns, width), each column through pieces of its own.
template <class T>
void evaluate(std::span<const Pieces<T>> columns, size_t order, const T* x, size_t n, T* out);

// Points in bags. The offsets rise from 0 to the number of points.
template <class T>
struct Bags {
  const T* x;
  std::span<const int64_t> offsets;
  size_t channels;
};

// out[b, c, :] = the sum over the points i of bag b of weights[i, c] * G(x[i]).
template <class T>
void pool(const Pieces<T>& pieces, size_t order, const Bags<T>& bags, const T* weights, T* out);

// out[i, c] = the inner product of G(x[i]) and pooled[b, c, :], where b is the bag of i.
template <class T>
void project(const Pieces<T>& pieces, size_t order, const Bags<T>& bags, const T* pooled, T* out);

}  // namespace longtail::tabulated
