// Loops over the vectors that lie side by side in a request's rows.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

void sum_vectors(Matrix<const float> from, size_t rows, size_t count, size_t dim, bool squared,
                 Matrix<const float> start, bool relu, float* out) {
  with_dim(dim, [=](auto size) {
    for (size_t row = 0; row < rows; ++row) {
      const float* x = from.data + row * from.stride;
      for_columns(size, [=](auto at) __attribute__((always_inline)) {
        using Vector = Floats<at.kCount>;
        Vector sum = {};
        for (size_t i = 0; i < count; ++i) {
          const Vector e = at.load(x + i * size);
          sum += squared ? e * e : e;
        }
        if (start.data) sum += at.load(start.data + row * start.stride);
        at.store(out + row * size, relu ? (sum < 0 ? Vector{} : sum) : sum);
      });
    }
  });
}

// A vector that shares its hash with an earlier one is counted each time. No pass waits for what
// it has written itself, nor branches on it.
size_t distinct_vectors(Matrix<const float> from, size_t rows, size_t dim, size_t most,
                        uint32_t* slots, float* out) {
  constexpr int kBits = 12;
  uint16_t firsts[1 << kBits], numbers[kMostDistinct], sources[kMostDistinct];
  for (size_t row = rows; row-- > 0;) {
    uint64_t word;
    __builtin_memcpy(&word, from.data + row * from.stride, sizeof word);
    firsts[slots[row] = word * 0x9e3779b97f4a7c15 >> (64 - kBits)] = row;
  }
  size_t count = 0;
  for (size_t row = 0; row < rows; ++row) count += (slots[row] = firsts[slots[row]]) == row;
  if (count > most) return count;
  count = 0;
  with_dim(dim, [&](auto size) {
    for (size_t row = 0; row < rows; ++row) {
      const float *x = from.data + row * from.stride, *first = from.data + slots[row] * from.stride;
      bool differs = false;
      for_columns(size, [&](auto at) __attribute__((always_inline)) {
        differs |= any(at.load(x) != at.load(first));
      });
      if (differs) [[unlikely]]
        slots[row] = row;
      numbers[row] = count;
      sources[count] = row;
      count += slots[row] == row;
    }
    for (size_t i = 0; i < count && count <= most; ++i) {
      __builtin_memcpy(out + i * size, from.data + sources[i] * from.stride, size * sizeof(float));
    }
  });
  for (size_t row = 0; row < rows; ++row) slots[row] = numbers[slots[row]];
  return count;
}

}  // namespace
}  // namespace longtail::dense
