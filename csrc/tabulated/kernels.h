// The loops of a tabulated net, for each instruction set. Plain data only, as kernels/kernels.h.
#pragma once

#include <cstddef>

namespace longtail::tabulated {

constexpr size_t kTerms = 6;

// A function from a number to `width` numbers, in pieces. Piece j is a polynomial in
// (x - origins[j]) / (origins[j + 1] - origins[j]). The first and the last piece are lines in
// x - origins[j], which hold below origins[1] and above the last origin.
//
// Origins that are out of order give wrong values, but no read outside the arrays.
template <class T>
struct Pieces {
  const T* origins;       // (count,)
  const T* coefficients;  // (count, kTerms, width), the constant term first.
  size_t count;           // At least 3.
  size_t width;
};

template <class T>
struct Loops {
  // Writes the derivative of this order at x[i * x_stride] to out + i * out_stride, for i < n.
  void (*evaluate)(const Pieces<T>& pieces, size_t order, const T* x, size_t x_stride, size_t n,
                   T* out, size_t out_stride);
  // sums (channels, width) += the transpose of weights (n, channels) times rows (n, width). Each
  // sum takes its terms in order, so it does not matter how a bag is cut into calls.
  void (*accumulate)(const T* weights, const T* rows, size_t n, size_t channels, size_t width,
                     T* sums);
  // out (n, channels) = rows (n, width) times the transpose of others (channels, width).
  void (*dots)(const T* rows, const T* others, size_t n, size_t channels, size_t width, T* out);
};

struct Kernels {
  Loops<float> floats;
  Loops<double> doubles;
};

}  // namespace longtail::tabulated
