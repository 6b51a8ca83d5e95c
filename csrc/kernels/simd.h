// Vectors of any width, down to one lane. The only file that knows about instruction sets.
//
// Every operation is exactly rounded and works lane by lane, and sums across lanes have one fixed
// shape, so all variants give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LONGTAIL_INLINE inline __attribute__((always_inline))

namespace longtail {
namespace {

constexpr int kLanes = LONGTAIL_LANES;

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <int N>
using Floats = typename VectorOf<float, N>::Type;
template <int N>
using Words = typename VectorOf<uint32_t, N>::Type;
template <int N>
using Ints = typename VectorOf<int32_t, N>::Type;

// N adjacent columns of a row, starting at `first`.
template <int N>
struct Columns {
  static constexpr int kCount = N;
  size_t first;

  LONGTAIL_INLINE Floats<N> load(const float* row) const {
    Floats<N> x;
    __builtin_memcpy(&x, row + first, sizeof x);
    return x;
  }
  LONGTAIL_INLINE void store(float* row, Floats<N> x) const {
    __builtin_memcpy(row + first, &x, sizeof x);
  }
  LONGTAIL_INLINE Words<N> numbers() const {
    Words<N> x = {};
    for (int i = 0; i < N; ++i) x[i] = i;
    return x + static_cast<uint32_t>(first);
  }
};

// Covers columns [first, dim) with the widest vectors that fit, and never touches one beyond.
template <class Body>
LONGTAIL_INLINE void for_columns(size_t dim, const Body& body, size_t first = 0) {
  for (; first + kLanes <= dim; first += kLanes) body(Columns<kLanes>{first});
  if (first == dim) return;
  if constexpr (kLanes > 4) {
    for (; first + 4 <= dim; first += 4) body(Columns<4>{first});
  }
  for (size_t left = (dim - first) % 4; left > 0; --left) body(Columns<1>{first++});
}

LONGTAIL_INLINE void fill(float* row, size_t dim, float value) {
  for (size_t i = 0; i < dim; ++i) row[i] = value;
}

template <class To, class From>
LONGTAIL_INLINE To bits_as(From x) {
  return __builtin_bit_cast(To, x);
}

template <class Vector>
LONGTAIL_INLINE Vector sqrt(Vector x) {
#if defined(__AVX512F__)
  if constexpr (sizeof x == 64) return _mm512_maskz_sqrt_ps(0xffff, x);
#endif
#if defined(__AVX__)
  if constexpr (sizeof x == 32) return _mm256_sqrt_ps(x);
#endif
#if defined(__SSE2__)
  if constexpr (sizeof x == 16) return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  if constexpr (sizeof x == 16) return vsqrtq_f32(x);
#endif
  for (size_t i = 0; i < sizeof x / sizeof(float); ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// kLanes signed bytes, as floats.
LONGTAIL_INLINE Floats<kLanes> load_bytes(const int8_t* from) {
  typename VectorOf<int8_t, kLanes>::Type bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
#if defined(__AVX512F__) && LONGTAIL_LANES == 16
  const auto ints = bits_as<Ints<16>>(_mm512_maskz_cvtepi8_epi32(0xffff, bits_as<__m128i>(bytes)));
#elif defined(__AVX2__) && LONGTAIL_LANES == 8
  const auto ints =
      bits_as<Ints<8>>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(bytes))));
#else
  const auto ints = __builtin_convertvector(bytes, Ints<kLanes>);
#endif
  return __builtin_convertvector(ints, Floats<kLanes>);
}

// Whether any lane of a comparison's result is true.
template <class Mask>
LONGTAIL_INLINE bool any(Mask mask) {
#if defined(__AVX512DQ__)
  if constexpr (sizeof mask == 64) return _mm512_movepi32_mask(bits_as<__m512i>(mask)) != 0;
#endif
#if defined(__AVX__)
  if constexpr (sizeof mask == 32) return _mm256_movemask_ps(bits_as<__m256>(mask)) != 0;
#endif
  int32_t all = 0;
  for (size_t i = 0; i < sizeof mask / sizeof all; ++i) all |= mask[i];
  return all != 0;
}

#if defined(__AVX512BW__)
// Up to n of the 16 floats at a place. No other is touched, and the lanes after them read as zero.
LONGTAIL_INLINE __mmask16 first_lanes(size_t n) { return n < 16 ? (1u << n) - 1 : 0xffff; }
LONGTAIL_INLINE Floats<16> load_first(const float* from, size_t n) {
  return _mm512_maskz_loadu_ps(first_lanes(n), from);
}
LONGTAIL_INLINE void store_first(float* to, Floats<16> x, size_t n) {
  _mm512_mask_storeu_ps(to, first_lanes(n), x);
}

// Each lane of these three holds two bfloat16s. They are in assembly, so that the compiler uses
// AVX-512 BF16 nowhere else: a caller has to check that the CPU has it.

// The first 16 floats and then the others, each rounded to the nearest.
LONGTAIL_INLINE Floats<16> halved(Floats<16> first, Floats<16> others) {
  Floats<16> halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(others));
  return halves;
}

// Moves halves i and 16 + i into lane i.
LONGTAIL_INLINE Floats<16> interleaved(Floats<16> halves) {
  const Words<16> order = Columns<16>{0}.numbers() * 0x10001 + (16 << 16);
  return bits_as<Floats<16>>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(order), bits_as<__m512i>(halves)));
}

// Adds each lane's two products to its float.
LONGTAIL_INLINE Floats<16> add_pair_products(Floats<16> sum, Floats<16> a, Floats<16> b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Adds each lane's four products, of a's unsigned bytes and b's signed ones, to its int32. A caller
// has to check that the CPU has AVX-512 VNNI.
LONGTAIL_INLINE Floats<16> add_byte_products(Floats<16> sum, Words<16> a, Floats<16> b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Rounds each float to the nearest unsigned byte.
LONGTAIL_INLINE void store_bytes(void* to, Floats<16> x) {
  const auto bytes = _mm512_maskz_cvtusepi32_epi8(0xffff, _mm512_maskz_cvtps_epi32(0xffff, x));
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

LONGTAIL_INLINE bool has_nan(Floats<16> x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q) != 0; }

LONGTAIL_INLINE float largest_lane(Floats<16> x) {
  for (uint32_t apart = 8; apart > 0; apart /= 2) {
    const auto others = bits_as<__m512i>(Columns<16>{0}.numbers() ^ apart);
    x = _mm512_maskz_max_ps(0xffff, x, _mm512_maskz_permutexvar_ps(0xffff, others, x));
  }
  return x[0];
}
#endif

// Asks for the cache lines of `bytes` bytes. Past the first few, the hardware follows on its own.
template <bool kForWriting = false>
LONGTAIL_INLINE void prefetch(const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  if (bytes > 512) bytes = 512;
  for (size_t offset = 0; offset < bytes; offset += 64) {
    __builtin_prefetch(first + offset, kForWriting);
  }
  // Only a size that neither divides a line nor is made of whole ones reaches into one more.
  if (bytes % 64 != 0 && (bytes & (bytes - 1)) != 0) {
    __builtin_prefetch(first + bytes - 1, kForWriting);
  }
}

// Calls body(dim) with the common widths as constants, so that their loops unroll.
template <size_t kDim>
struct FixedDim {
  constexpr operator size_t() const { return kDim; }
};
template <class Body>
LONGTAIL_INLINE void with_dim(size_t dim, const Body& body) {
  switch (dim) {
    case 1:
      return body(FixedDim<1>{});
    case 8:
      return body(FixedDim<8>{});
    case 16:
      return body(FixedDim<16>{});
    case 32:
      return body(FixedDim<32>{});
    case 64:
      return body(FixedDim<64>{});
    default:
      return body(dim);
  }
}

}  // namespace
}  // namespace longtail
