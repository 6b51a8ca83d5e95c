// Checks the shapes and strides of the matrices that the dense network's kernels are given.
#pragma once

#include "bindings/common.h"
#include "dense/kernels.h"

namespace longtail::bindings {

template <size_t kDims>
using AnyStrides = nb::ndarray<float, nb::ndim<kDims>, nb::device::cpu>;

template <class A>
size_t stride_of(const A& array, size_t axis) {
  require(array.stride(axis) >= 0, "an array has a negative stride");
  return array.shape(axis) == 1 ? 1 : static_cast<size_t>(array.stride(axis));
}

inline dense::View view_of(const AnyStrides<2>& x, size_t rows, size_t columns,
                           bool transposed = false) {
  const size_t down = transposed, across = !transposed;
  require(x.shape(down) == rows && x.shape(across) == columns, "a matrix has the wrong shape");
  return {x.data(), stride_of(x, down), stride_of(x, across)};
}

inline Matrix<float> rows_of(const AnyStrides<2>& x, size_t rows, size_t columns) {
  const dense::View view = view_of(x, rows, columns);
  require(view.column == 1 || x.size() == 0, "a matrix's rows are not contiguous");
  return {x.data(), view.row};
}

inline Matrix<const float> input_of(const AnyStrides<2>& x, size_t rows, size_t columns) {
  const Matrix<float> matrix = rows_of(x, rows, columns);
  return {matrix.data, matrix.stride};
}

void bind_attention(nb::module_ module);

}  // namespace longtail::bindings
