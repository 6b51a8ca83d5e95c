// Sums over ragged groups: pooling on the way forward, and gradients on the way back.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace longtail {
namespace {

// Sums kVectors * N columns of terms [begin, end) in registers. visit(i) runs before term i.
template <int kVectors, int N, class Source, class Visit>
LONGTAIL_INLINE void sum_block(const Segments& terms, size_t begin, size_t end, size_t first,
                               const Source& source, const Visit& visit, float* out) {
  Floats<N> sums[kVectors] = {};
  for (size_t i = begin; i < end; ++i) {
    if (first == 0) visit(i);
    const float* vector = source(terms.sources[i]);
    const float scale = terms.scales ? terms.scales[i] : 1.0f;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Floats<N> x = Columns<N>{first + v * N}.load(vector);
      sums[v] += terms.scales ? x * scale : x;
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) Columns<N>{first + v * N}.store(out, sums[v]);
}

template <class Source, class Visit>
LONGTAIL_INLINE void sum_terms(const Segments& terms, size_t begin, size_t end, size_t dim,
                               const Source& source, const Visit& visit, float* out) {
  size_t first = 0;
  for (; first + 8 * kLanes <= dim; first += 8 * kLanes) {
    sum_block<8, kLanes>(terms, begin, end, first, source, visit, out);
  }
  if (first + 4 * kLanes <= dim) {
    sum_block<4, kLanes>(terms, begin, end, first, source, visit, out);
    first += 4 * kLanes;
  }
  if (first + 2 * kLanes <= dim) {
    sum_block<2, kLanes>(terms, begin, end, first, source, visit, out);
    first += 2 * kLanes;
  }
  const auto rest = [&]<int N>(Columns<N> c) {
    sum_block<1, N>(terms, begin, end, c.first, source, visit, out);
  };
  for_columns(dim, rest, first);
}

// How many rows ahead to prefetch, so that about as many cache lines are in flight at any width.
LONGTAIL_INLINE size_t rows_ahead(size_t dim) { return dim <= 16 ? 32 : dim <= 64 ? 16 : 6; }

// Calls ask(i) for the items from `next` on, a burst at a time, to stay a burst ahead of `needed`.
// Returns the first item not yet asked for.
//
// A scattered row is likely to miss the TLB as well as the cache. Where much arithmetic lies
// between two prefetches, their waits hardly overlap; back to back, they do. `ask` should prefetch
// only a row's first line: a burst of whole rows is slower than none.
template <class Ask>
LONGTAIL_INLINE size_t ask_ahead(size_t next, size_t needed, size_t end, size_t burst,
                                 const Ask& ask) {
  if (needed + burst <= next) return next;
  const size_t stop = needed + 2 * burst < end ? needed + 2 * burst : end;
  for (; next < stop; ++next) ask(next);
  return next;
}

inline void pool(Segments bags, const float* const* vectors, size_t any_dim, Matrix<float> out,
                 size_t begin, size_t end) {
  const size_t last_term = bags.starts ? bags.starts[end] : end;
  with_dim(any_dim, [=](auto dim) {
    const size_t ahead = rows_ahead(dim);
    const auto source = [=](uint32_t slot) { return vectors[slot]; };
    const auto visit = [=](size_t i) {
      if (i + ahead < last_term) prefetch(vectors[bags.sources[i + ahead]], dim * sizeof(float));
    };
    if (bags.starts) {
      const auto first_line = [=](size_t i) { __builtin_prefetch(source(bags.sources[i])); };
      const auto other_lines = [=](size_t i) {
        const bool in_one_line = dim <= 16 && (dim & (dim - 1)) == 0;
        if (!in_one_line) visit(i);
      };
      for (size_t g = begin, asked = bags.starts[begin]; g < end; ++g) {
        asked = ask_ahead(asked, bags.starts[g + 1], last_term, 64, first_line);
        sum_terms(bags, bags.starts[g], bags.starts[g + 1], dim, source, other_lines,
                  out.data + g * out.stride);
      }
    } else {
      for (size_t g = begin; g < end; ++g) {
        if (g + ahead < end)
          prefetch<true>(out.data + (g + ahead) * out.stride, dim * sizeof(float));
        sum_terms(bags, g, g + 1, dim, source, visit, out.data + g * out.stride);
      }
    }
  });
}

inline void scatter(Segments bags, size_t n, Matrix<const float> grads, size_t any_dim, float* sums,
                    size_t begin, size_t end) {
  with_dim(any_dim, [=](auto dim) {
    const size_t ahead = rows_ahead(dim);
    const auto add = [=](size_t i, const float* grad) {
      const size_t slot = bags.sources[i];
      if (slot - begin >= end - begin) return;
      float* sum = sums + slot * dim;
      if (bags.scales) {
        const float scale = bags.scales[i];
        for_columns(dim, [=](auto c) { c.store(sum, c.load(sum) + c.load(grad) * scale); });
      } else {
        for_columns(dim, [=](auto c) { c.store(sum, c.load(sum) + c.load(grad)); });
      }
    };
    for (size_t g = 0; g < n; ++g) {
      const float* grad = grads.data + g * grads.stride;
      if (g + ahead < n) prefetch(grad + ahead * grads.stride, dim * sizeof(float));
      if (bags.starts) {
        for (size_t i = bags.starts[g], stop = bags.starts[g + 1]; i < stop; ++i) add(i, grad);
      } else {
        add(g, grad);
      }
    }
  });
}

}  // namespace
}  // namespace longtail
