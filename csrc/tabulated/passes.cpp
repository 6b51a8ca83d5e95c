#include "tabulated/passes.h"

#include <algorithm>
#include <memory>
#include <type_traits>

#include "base/threads.h"
#include "dense/kernels.h"
#include "kernels/dispatch.h"

namespace longtail::tabulated {
namespace {

constexpr size_t kTileBytes = 8 << 10;  // Stays in the first cache, beside the sums.
constexpr size_t kRows = 64;

template <class T>
const Loops<T>& loops() {
  if constexpr (std::is_same_v<T, float>) {
    return kernels().dense->tabulated.floats;
  } else {
    return kernels().dense->tabulated.doubles;
  }
}

// Evaluates the points [begin, end) a tile at a time, and calls body(bag, first, count, rows) on
// each run of them that lies in one bag.
template <class T, class Body>
void for_runs(const Pieces<T>& pieces, size_t order, const Bags<T>& bags, size_t begin, size_t end,
              const Body& body) {
  const size_t width = pieces.width;
  const size_t tile = std::clamp(kTileBytes / (width * sizeof(T)), size_t{4}, kRows);
  const auto rows = std::make_unique_for_overwrite<T[]>(tile * width);
  const auto offsets = bags.offsets;
  size_t bag = std::ranges::upper_bound(offsets, static_cast<int64_t>(begin)) - offsets.begin() - 1;
  for (size_t start = begin; start < end; start += tile) {
    const size_t stop = std::min(start + tile, end);
    loops<T>().evaluate(pieces, order, bags.x + start, 1, stop - start, rows.get(), width);
    for (size_t first = start, last; first < stop; first = last) {
      while (static_cast<size_t>(offsets[bag + 1]) <= first) ++bag;
      last = std::min<size_t>(offsets[bag + 1], stop);
      body(bag, first, last - first, rows.get() + (first - start) * width);
    }
  }
}

}  // namespace

template <class T>
void evaluate(std::span<const Pieces<T>> columns, size_t order, const T* x, size_t n, T* out) {
  const size_t count = columns.size(), width = columns[0].width;
  parallel_for(n, count * width * kTerms / 2, [&](size_t begin, size_t end) {
    for (size_t first = begin; first < end; first += kRows) {
      for (size_t column = 0; column < count; ++column) {
        const size_t cell = first * count + column, rows = std::min(kRows, end - first);
        loops<T>().evaluate(columns[column], order, x + cell, count, rows, out + cell * width,
                            count * width);
      }
    }
  });
}

template <class T>
void pool(const Pieces<T>& pieces, size_t order, const Bags<T>& bags, const T* weights, T* out) {
  const size_t count = bags.offsets.size() - 1, channels = bags.channels, width = pieces.width;
  const size_t size = channels * width, points = bags.offsets.back() / std::max(count, size_t{1});
  parallel_for(count, (points + 1) * (size + kTerms * width), [&](size_t begin, size_t end) {
    std::fill(out + begin * size, out + end * size, T{0});
    for_runs(pieces, order, bags, bags.offsets[begin], bags.offsets[end],
             [&](size_t bag, size_t first, size_t n, const T* rows) {
               loops<T>().accumulate(weights + first * channels, rows, n, channels, width,
                                     out + bag * size);
             });
  });
}

template <class T>
void project(const Pieces<T>& pieces, size_t order, const Bags<T>& bags, const T* pooled, T* out) {
  const size_t channels = bags.channels, width = pieces.width;
  parallel_for(bags.offsets.back(), (channels + kTerms) * width, [&](size_t begin, size_t end) {
    for_runs(pieces, order, bags, begin, end,
             [&](size_t bag, size_t first, size_t n, const T* rows) {
               loops<T>().dots(rows, pooled + bag * channels * width, n, channels, width,
                               out + first * channels);
             });
  });
}

#define LONGTAIL_PASSES(T)                                                          \
  template void evaluate(std::span<const Pieces<T>>, size_t, const T*, size_t, T*); \
  template void pool(const Pieces<T>&, size_t, const Bags<T>&, const T*, T*);       \
  template void project(const Pieces<T>&, size_t, const Bags<T>&, const T*, T*);
LONGTAIL_PASSES(float)
LONGTAIL_PASSES(double)

}  // namespace longtail::tabulated
