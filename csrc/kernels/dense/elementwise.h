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

template <class T>
LONGTAIL_INLINE void convert(const void* start, size_t stride, float* __restrict out, size_t n) {
  const T* from = static_cast<const T*>(start);
  if (stride == 0) return fill(out, n, static_cast<float>(*from));
  if (stride == 1) {
    for (size_t i = 0; i < n; ++i) out[i] = static_cast<float>(from[i]);
  } else {
    for (size_t i = 0; i < n; ++i) out[i] = static_cast<float>(from[i * stride]);
  }
}

void load(Element type, const void* from, size_t stride, float* out, size_t n) {
  if (type == Element::kBool) return convert<uint8_t>(from, stride, out, n);
  if (type == Element::kInt16) return convert<int16_t>(from, stride, out, n);
  if (stride != 1) return convert<float>(from, stride, out, n);
  for_columns(n, [=](auto at) { at.store(out, at.load(static_cast<const float*>(from))); });
}

void store(Element type, const float* from, void* out, size_t n) {
  if (type == Element::kFloat) return load(type, from, 1, static_cast<float*>(out), n);
  uint8_t* __restrict truths = static_cast<uint8_t*>(out);
  for (size_t i = 0; i < n; ++i) truths[i] = from[i] != 0;
}

float sum(const float* values, size_t n) {
  Floats<4> a = {}, b = {};
  size_t i = 0;
  for (; i + 8 <= n; i += 8) {
    a += Columns<4>{i}.load(values);
    b += Columns<4>{i + 4}.load(values);
  }
  a += b;
  float total = (a[0] + a[2]) + (a[1] + a[3]);
  for (; i < n; ++i) total += values[i];
  return total;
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
