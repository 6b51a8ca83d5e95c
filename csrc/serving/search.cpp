#include "serving/search.h"

#include <algorithm>
#include <cmath>

#include "kernels/dispatch.h"

namespace longtail::serving {
namespace {

constexpr size_t kBlock = 256;

void score(Shape shape, const uint8_t* rows, size_t n, const float* query,
           std::vector<float>& scratch, float* out) {
  if (shape.encoding == Encoding::kInt8) {
    return kernels().score_bytes(reinterpret_cast<const int8_t*>(rows), n, query, shape.dim, out);
  }
  const float* floats = reinterpret_cast<const float*>(rows);
  if (shape.encoding == Encoding::kFloat16) {
    scratch.resize(n * shape.dim);
    kernels().decode(Dtype::kFloat16, rows, scratch.data(), scratch.size());
    floats = scratch.data();
  }
  kernels().score_floats(floats, n, query, shape.dim, out);
}

}  // namespace

Found search(Shape shape, const uint8_t* rows, size_t count, const float* query,
             std::span<const int64_t> hidden, size_t k, std::optional<size_t> target) {
  Found found;
  auto& heap = found.best;  // Its top is the worst.
  const auto better = [](const auto& a, const auto& b) {
    return a.first > b.first || (a.first == b.first && a.second < b.second);
  };
  const size_t width = shape.row_bytes();
  std::vector<float> scratch;
  float scores[kBlock], own = 0, least = k > 0 ? -INFINITY : INFINITY;
  if (target) score(shape, rows + *target * width, 1, query, scratch, &own);
  auto next_hidden = hidden.begin();
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t n = std::min(kBlock, count - first);
    score(shape, rows + first * width, n, query, scratch, scores);
    for (; next_hidden != hidden.end() && size_t(*next_hidden) < first + n; ++next_hidden) {
      scores[*next_hidden - first] = -INFINITY;
    }
    if (target) {
      const size_t before = std::clamp(*target, first, first + n) - first;
      found.ahead += std::count_if(scores, scores + before, [=](float x) { return x >= own; });
      found.ahead += std::count_if(scores + before, scores + n, [=](float x) { return x > own; });
    }
    int any = 0;
    for (size_t i = 0; i < n; ++i) any |= scores[i] > least;
    for (size_t i = 0; any && i < n; ++i) {
      if (!(scores[i] > least)) continue;
      if (heap.size() == k) {
        std::ranges::pop_heap(heap, better);
        heap.pop_back();
      }
      heap.emplace_back(scores[i], first + i);
      std::ranges::push_heap(heap, better);
      if (heap.size() == k) least = heap.front().first;
    }
  }
  std::ranges::sort(heap, better);
  return found;
}

}  // namespace longtail::serving
