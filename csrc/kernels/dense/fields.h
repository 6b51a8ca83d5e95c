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

// A vector whose place in the hash table has been taken since is counted again.
size_t distinct_vectors(Matrix<const float> from, size_t rows, size_t dim, size_t most,
                        uint32_t* slots, float* out) {
  constexpr int kBits = 11;
  uint16_t latest[1 << kBits] = {};
  size_t count = 0;
  with_dim(dim, [&](auto size) {
    for (size_t row = 0; row < rows && count <= most; ++row) {
      const float* x = from.data + row * from.stride;
      uint64_t word;
      __builtin_memcpy(&word, x, sizeof word);
      uint16_t& seen = latest[word * 0x9e3779b97f4a7c15 >> (64 - kBits)];
      const float* other = from.data + seen * from.stride;
      uint32_t differs = row == 0;
      for (size_t i = 0; i < size; ++i)
        differs |= bits_as<uint32_t>(x[i]) ^ bits_as<uint32_t>(other[i]);
      __builtin_memcpy(out + count * size, x, size * sizeof(float));
      slots[row] = count;
      seen = differs ? row : seen;
      slots[row] = slots[seen];
      count += differs != 0;
    }
  });
  return count;
}

}  // namespace
}  // namespace longtail::dense
