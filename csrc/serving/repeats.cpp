#include "serving/repeats.h"

#include <vector>

#include "base/buffer.h"
#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::serving {
namespace {

using dense::kStrip;
using dense::Product;

constexpr size_t kFewestRows = 32, kMostRows = dense::kMostDistinct, kLeastDim = 8;
// Of the distinct vectors' products. The weights need the rest of the L2 cache.
constexpr size_t kCachedFloats = 16 * 1024;

struct Field {
  size_t top;          // Its first row of the weights.
  size_t first, size;  // Its distinct vectors, padded to whole strips.
};

void multiply_block(const dense::Weights& weights, const Product& p, size_t dim) {
  const dense::Kernels& loops = *kernels().dense;
  const size_t most = p.m * 2 / 3;  // With more, adding up the products takes longer than it saves.
  const Buffer<float> vectors(p.k * (most + kStrip));
  const Buffer<uint32_t> slots(p.k / dim * p.m);
  std::vector<Field> repeated;
  std::vector<dense::Range> others;
  size_t distinct = 0;
  for (size_t top = 0; top < p.k; top += dim) {
    float* own = &vectors[distinct * dim];
    const size_t count = loops.distinct_vectors({p.a.data + top, p.a.row}, p.m, dim, most,
                                                &slots[repeated.size() * p.m], own);
    if (count <= most) {
      repeated.push_back({top, distinct, round_up(count, kStrip)});
      std::fill(own + count * dim, own + repeated.back().size * dim, 0.0f);
      distinct += repeated.back().size;
    } else if (!others.empty() && others.back().end == top) {
      others.back().end += dim;
    } else {
      others.push_back({top, top + dim});
    }
  }
  if (repeated.empty()) return weights.multiply(p);
  const size_t panel = weights.panel_width();
  const size_t across = std::max(panel, kCachedFloats / distinct / panel * panel);
  const Buffer<float> table(distinct * std::min(across, p.n));
  std::vector<dense::Picks> picks(repeated.size());
  for (size_t left = 0; left < p.n; left += across) {
    const size_t n = std::min(across, p.n - left);
    for (size_t i = 0; i < repeated.size(); ++i) {
      const auto [top, first, size] = repeated[i];
      const Matrix<float> to = {&table[first * n], n};
      weights.multiply({size, n, dim, {&vectors[first * dim], dim, 1}, {}, {}, false, {}, to}, top,
                       left);
      picks[i] = {to.data, &slots[i * p.m]};
    }
    const Matrix<float> out = {p.out.data + left, p.out.stride};
    const float* start = p.adds ? out.data : p.bias ? p.bias + left : nullptr;
    loops.add_picks(picks.data(), picks.size(), {0, p.m}, n, {start, p.adds ? out.stride : 0}, out);
    for (const auto& [top, end] : others) {
      const dense::View a = {p.a.data + top, p.a.row, 1};
      const bool relu = p.relu && top == others.back().begin;
      weights.multiply({p.m, n, end - top, a, {}, {}, relu, {}, out, true}, top, left);
    }
  }
  float* const all = p.out.data;
  if (p.relu && others.empty()) loops.apply(dense::Op::kRelu, all, all, all, all, p.m * p.n);
}

}  // namespace

void multiply_repeats(const dense::Weights& weights, const Product& p, size_t dim) {
  if (dim < kLeastDim || p.k % dim != 0 || !weights.divides_at(dim) || p.m < kFewestRows ||
      thread_budget() > 1) {
    return weights.multiply(p);
  }
  const size_t blocks = (p.m + kMostRows - 1) / kMostRows;
  for (size_t i = 0; i < blocks; ++i) {
    const size_t first = p.m * i / blocks;
    Product block = p;
    block.m = p.m * (i + 1) / blocks - first;
    block.a.data += first * p.a.row;
    block.out.data += first * p.out.stride;
    multiply_block(weights, block, dim);
  }
}

}  // namespace longtail::serving
