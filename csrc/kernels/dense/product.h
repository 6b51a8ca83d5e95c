// A matrix product in the manner of BLIS: a strip of a against a packed panel of b, in registers.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

constexpr size_t kMostVectors =
    kLanes == 16 ? 4 : 2;  // A strip of so many vectors fills the registers.
constexpr size_t kPanel = kMostVectors * kLanes;
constexpr size_t kCachedFloats = 48 * 1024;  // The part of b that should stay in the L2 cache.

LONGTAIL_INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

// Copies rows [0, k) of columns [0, n) into groups of kWidth columns.
template <size_t kWidth>
LONGTAIL_INLINE void pack_groups(View from, size_t k, size_t n, float* out, size_t stride) {
  const size_t whole = from.column == 1 ? n / kWidth : 0;
  constexpr size_t kRows = 8;  // At a time, so that reads and writes both fill cache lines.
  for (size_t top = 0; top < k && whole; top += kRows) {
    for (size_t group = 0; group < whole; ++group) {
      if (group * kWidth % 16 < kWidth) {  // Once for each cache line, the rows after next.
        for (size_t row = top + 2 * kRows; row < top + 3 * kRows; ++row) {
          __builtin_prefetch(from.data + row * from.row + group * kWidth);
        }
      }
      for (size_t row = top; row < least(k, top + kRows); ++row) {
        __builtin_memcpy(out + group * stride + row * kWidth,
                         from.data + row * from.row + group * kWidth, kWidth * sizeof(float));
      }
    }
  }
  for (size_t first = whole * kWidth; first < n; first += kWidth) {
    float* group = out + first / kWidth * stride;
    const size_t width = least(kWidth, n - first);
    if (width < kWidth) fill(group, k * kWidth, 0);
    for (size_t top = 0; top < k; top += 2 * kRows) {
      for (size_t column = 0; column < width; ++column) {
        const float* source = from.data + (first + column) * from.column;
        for (size_t row = top; row < least(k, top + 2 * kRows); ++row) {
          group[row * kWidth + column] = source[row * from.row];
        }
      }
    }
  }
}

void pack(View b, size_t k, size_t n, float* panels, size_t stride) {
  pack_groups<kPanel>(b, k, n, panels, stride);
}

// What becomes of one strip's sums against one panel.
struct Finish {
  Matrix<float> out;
  bool adds;  // To what `out` holds.
  const float* bias;
  bool relu;
  Matrix<const float> gate;
};

struct InFloats {
  static LONGTAIL_INLINE Floats<kLanes> add(Floats<kLanes> sum, float a, Floats<kLanes> b) {
    return sum + a * b;
  }
  // Makes floats of the finished sums, given what follows their packed row and columns.
  static LONGTAIL_INLINE Floats<kLanes> total(Floats<kLanes> sum, const float*, const float*) {
    return sum;
  }
};

// a[row][i * kStep] is the strip's word (row, i), of k.
template <size_t kRows, size_t kVectors, size_t kStep, class Terms>
__attribute__((noinline)) void multiply_tile(const float* const* strip, const float* panel,
                                             size_t k, const Finish& finish) {
  using Vector = Floats<kLanes>;
  const Finish f = finish;
  const float* a[kRows];
  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 8
  for (size_t row = 0; row < kRows; ++row) {
    a[row] = kStep == 1 ? strip[row] : strip[0] + row;
    prefetch<true>(f.out.data + row * f.out.stride, kPanel * sizeof(float));
    if (f.gate.data) prefetch(f.gate.data + row * f.gate.stride, kPanel * sizeof(float));
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < k; ++i) {
    Vector b[kVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v)
      b[v] = Columns<kLanes>{v * kLanes}.load(panel + i * kPanel);
#pragma GCC unroll 8
    for (size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v)
        sums[row][v] = Terms::add(sums[row][v], a[row][i * kStep], b[v]);
    }
  }
#pragma GCC unroll 8
  for (size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      const Columns<kLanes> at{v * kLanes};
      Vector x = Terms::total(sums[row][v], a[row] + k * kStep, panel + k * kPanel + at.first);
      if (f.adds) x += at.load(f.out.data + row * f.out.stride);
      if (f.bias) x += at.load(f.bias);
      if (f.relu) x = x < 0 ? Vector{} : x;
      if (f.gate.data) x = at.load(f.gate.data + row * f.gate.stride) <= 0 ? Vector{} : x;
      at.store(f.out.data + row * f.out.stride, x);
    }
  }
}

LONGTAIL_INLINE void copy_block(const float* from, size_t from_stride, float* to, size_t to_stride,
                                size_t rows, size_t columns) {
  for (size_t row = 0; row < rows; ++row) {
    for_columns(columns, [&](auto at) {
      at.store(to + row * to_stride, at.load(from + row * from_stride));
    });
  }
}

// With the fewest vectors that cover these columns.
template <size_t kVectors, size_t kStep, class Terms>
void multiply_narrow(const float* const* strip, const float* panel, size_t k, const Finish& f,
                     size_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) {
      return multiply_narrow<kVectors - 1, kStep, Terms>(strip, panel, k, f, columns);
    }
  }
  multiply_tile<kStrip, kVectors, kStep, Terms>(strip, panel, k, f);
}

// A tile that reaches past the edge of `out` is worked out in a copy.
template <size_t kStep, class Terms>
void multiply_edge(const float* const* strip, const float* panel, size_t k, const Finish& f,
                   size_t rows, size_t columns) {
  float out[kStrip * kPanel], gate[kStrip * kPanel], bias[kPanel] = {};
  if (f.adds) fill(out, kStrip * kPanel, 0);
  if (f.adds) copy_block(f.out.data, f.out.stride, out, kPanel, rows, columns);
  if (f.gate.data) fill(gate, kStrip * kPanel, 0);
  if (f.gate.data) copy_block(f.gate.data, f.gate.stride, gate, kPanel, rows, columns);
  if (f.bias) copy_block(f.bias, 0, bias, 0, 1, columns);
  const Finish inside = {
      {out, kPanel}, f.adds, bias, f.relu, {f.gate.data ? gate : nullptr, kPanel}};
  multiply_narrow<kMostVectors, kStep, Terms>(strip, panel, k, inside, columns);
  copy_block(out, kPanel, f.out.data, f.out.stride, rows, columns);
}

template <size_t kStep, class Terms>
void multiply_strip(const Product& p, const float* const* strip, Panels panels, size_t row,
                    size_t rows, Range columns, Range inner, size_t k) {
  const bool last = inner.end == p.k;
  for (size_t column = columns.begin; column < columns.end; column += kPanel) {
    const float* gate = last && p.gate.data ? p.gate.data + row * p.gate.stride + column : nullptr;
    const Finish finish = {{p.out.data + row * p.out.stride + column, p.out.stride},
                           p.adds || inner.begin > 0,
                           last && p.bias ? p.bias + column : nullptr,
                           last && p.relu,
                           {gate, p.gate.stride}};
    const float* panel = panels.data + column / kPanel * panels.stride;
    const size_t width = least(kPanel, columns.end - column);
    if (rows == kStrip && width % kLanes == 0) {
      multiply_narrow<kMostVectors, kStep, Terms>(strip, panel, k, finish, width);
    } else if (rows == 1 && width == kPanel) {
      multiply_tile<1, kMostVectors, kStep, Terms>(strip, panel, k, finish);
    } else {
      multiply_edge<kStep, Terms>(strip, panel, k, finish, rows, width);
    }
  }
}

void multiply(const Product& p, Panels panels, Range rows, Range columns, Range inner,
              float* scratch) {
  const size_t k = inner.end - inner.begin;
  const float* a = p.a.data + inner.begin * p.a.column;
  const bool in_place = p.a.column == 1;  // Rows that are contiguous need no packing.
  if (!in_place) {
    const View transposed = {a + rows.begin * p.a.row, p.a.column, p.a.row};
    pack_groups<kStrip>(transposed, k, rows.end - rows.begin, scratch, k * kStrip);
  }
  const size_t cached = (kCachedFloats / (k + 1) / kPanel + 1) * kPanel;
  for (size_t left = columns.begin; left < columns.end; left += cached) {
    const Range block = {left, least(columns.end, left + cached)};
    for (size_t row = rows.begin; row < rows.end; row += kStrip) {
      const size_t height = least(kStrip, rows.end - row);
      const float* strip[kStrip];
      if (in_place) {
        for (size_t i = 0; i < kStrip; ++i) strip[i] = a + (row + least(i, height - 1)) * p.a.row;
        for (size_t i = kStrip; i < 2 * kStrip; ++i) {
          prefetch(a + (row + i) * p.a.row, k * sizeof(float));
        }
        multiply_strip<1, InFloats>(p, strip, panels, row, height, block, inner, k);
      } else {
        strip[0] = scratch + (row - rows.begin) * k;
        multiply_strip<kStrip, InFloats>(p, strip, panels, row, height, block, inner, k);
      }
    }
  }
}

}  // namespace
}  // namespace longtail::dense
