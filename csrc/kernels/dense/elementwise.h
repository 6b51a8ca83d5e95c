// The steps of a chain of elementwise operations, and the sums of batch normalisation.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

// 1 / (1 + e^-x), with Cephes' polynomial for the exponential: within 3 units in the last place.
template <int N>
LONGTAIL_INLINE Floats<N> sigmoid(Floats<N> x) {
  using Vector = Floats<N>;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the bits.
  Vector t = x > 87.0f ? Vector{} - 87.0f : -x;
  t = t > 88.0f ? Vector{} + 88.0f : t;
  const Vector rounded = t * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vector r = t - n * 0.693359375f + n * 2.12194440e-4f;
  Vector p = r * 1.9875691500e-4f + 1.3981999507e-3f;
  p = p * r + 8.3334519073e-3f;
  p = p * r + 4.1665795894e-2f;
  p = p * r + 1.6666665459e-1f;
  p = p * r + 0.5f;
  const Vector power = bits_as<Vector>((bits_as<Words<N>>(rounded) + 127u) << 23);
  const Vector y = 1.0f / (1.0f + (p * r * r + r + 1.0f) * power);
  return x < -88.0f ? Vector{} : y;
}

void apply(Op op, const float* a, const float* b, const float* c, float* out, size_t n) {
  // An operand that an operation does not use is never loaded.
  const auto each = [=](auto f) __attribute__((always_inline)) {
    const auto step = [=](auto at) __attribute__((always_inline)) {
      at.store(out, f(at.load(a), at.load(b), at.load(c), Floats<at.kCount>{}));
    };
    size_t first = 0;
    for (; first + 4 * kLanes <= n; first += 4 * kLanes) {
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) step(Columns<kLanes>{first + i * kLanes});
    }
    for_columns(n, step, first);
  };
#define LONGTAIL_CASE(name, result)                                          \
  case Op::name:                                                             \
    return each([](auto x, [[maybe_unused]] auto y, [[maybe_unused]] auto z, \
                   [[maybe_unused]] auto zero) __attribute__((always_inline)) { return result; })
  switch (op) {
    LONGTAIL_CASE(kCopy, x);
    LONGTAIL_CASE(kAdd, x + y);
    LONGTAIL_CASE(kSub, x - y);
    LONGTAIL_CASE(kMul, x * y);
    LONGTAIL_CASE(kDiv, x / y);
    LONGTAIL_CASE(kRelu, x < 0 ? zero : x);
    LONGTAIL_CASE(kSigmoid, sigmoid<sizeof x / sizeof(float)>(x));
    LONGTAIL_CASE(kSqrt, sqrt(x));
    LONGTAIL_CASE(kLess, x < y ? zero + 1 : zero);
    LONGTAIL_CASE(kLessEqual, x <= y ? zero + 1 : zero);
    LONGTAIL_CASE(kEqual, x == y ? zero + 1 : zero);
    LONGTAIL_CASE(kWhere, x != 0 ? y : z);
  }
#undef LONGTAIL_CASE
}

LONGTAIL_INLINE void copy_row(const float* from, float* out, size_t n) {
  for_columns(n, [=](auto at) { at.store(out, at.load(from)); });
}

template <class T>
LONGTAIL_INLINE void convert(const void* start, size_t row_stride, size_t stride, size_t rows,
                             size_t columns, float* __restrict out) {
  const T* from = static_cast<const T*>(start);
  for (size_t row = 0; row < rows; ++row, from += row_stride, out += columns) {
    if (stride == 0) {
      const float x = *from;
      for_columns(columns, [=](auto at) { at.store(out, x - Floats<at.kCount>{}); });
    } else if (stride != 1) {
      for (size_t i = 0; i < columns; ++i) out[i] = from[i * stride];
    } else if constexpr (sizeof(T) == sizeof(float)) {
      prefetch(from + rows * row_stride, columns * sizeof(T));  // The next tile's.
      copy_row(from, out, columns);
    } else {
      for (size_t i = 0; i < columns; ++i) out[i] = from[i];
    }
  }
}

void load(Element type, const void* from, size_t row_stride, size_t stride, size_t rows,
          size_t columns, float* out) {
  switch (type) {
    case Element::kFloat:
      return convert<float>(from, row_stride, stride, rows, columns, out);
    case Element::kBool:
      return convert<uint8_t>(from, row_stride, stride, rows, columns, out);
    case Element::kInt16:
      return convert<int16_t>(from, row_stride, stride, rows, columns, out);
  }
}

void store(Element type, const float* from, size_t rows, size_t columns, void* out,
           size_t row_stride) {
  for (size_t row = 0; row < rows; ++row, from += columns) {
    if (type == Element::kFloat) {
      copy_row(from, static_cast<float*>(out) + row * row_stride, columns);
    } else {
      uint8_t* __restrict truths = static_cast<uint8_t*>(out) + row * row_stride;
      for (size_t i = 0; i < columns; ++i) truths[i] = from[i] != 0;
    }
  }
}

void row_sums(const float* from, size_t rows, size_t columns, float* out, bool add) {
  for (size_t row = 0; row < rows; ++row, from += columns) {
    Floats<4> a = {}, b = {};
    size_t i = 0;
    for (; i + 8 <= columns; i += 8) {
      a += Columns<4>{i}.load(from);
      b += Columns<4>{i + 4}.load(from);
    }
    a += b;
    float total = (a[0] + a[2]) + (a[1] + a[3]);
    for (; i < columns; ++i) total += from[i];
    out[row] = add ? out[row] + total : total;
  }
}

void moments(Matrix<const float> x, size_t rows, size_t columns, float* sums, float* squares) {
  fill(sums, columns, 0);
  fill(squares, columns, 0);
  for (size_t row = 1; row < rows; ++row) {
    for_columns(columns, [=](auto at) {
      const auto deviation = at.load(x.data + row * x.stride) - at.load(x.data);
      at.store(sums, at.load(sums) + deviation);
      at.store(squares, at.load(squares) + deviation * deviation);
    });
  }
}

}  // namespace
}  // namespace longtail::dense
