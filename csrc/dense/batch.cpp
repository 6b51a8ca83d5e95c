#include "dense/batch.h"

#include <stdexcept>
#include <string>

#include "base/buffer.h"
#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::dense {
namespace {

constexpr size_t kBlockRows = 64;  // Summed on their own, whichever thread does it.

// Calls body(pairs, samples, scratch) on ranges of samples.
template <class Body>
void for_pairs(Vectors v, size_t samples, std::span<const int64_t> places, const Body& body) {
  Buffer<uint32_t> lower(places.size()), upper(places.size());
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t place = static_cast<size_t>(places[i]);
    if (place >= v.count * v.count) {
      throw std::out_of_range("index " + std::to_string(places[i]) + " is out of range for " +
                              std::to_string(v.count * v.count) + " dot products");
    }
    const size_t a = place / v.count, b = place % v.count;
    lower[i] = static_cast<uint32_t>(std::max(a, b) * padded(v.count) + std::min(a, b));
    upper[i] = static_cast<uint32_t>(std::min(a, b) * padded(v.count) + std::max(a, b));
  }
  parallel_for(samples, v.count * (v.count + v.dim), [&](size_t begin, size_t end) {
    const Buffer<float> scratch((v.count + v.dim) * padded(v.count));
    body(Pairs{lower.data(), upper.data(), places.size()}, Range{begin, end}, scratch.data());
  });
}

}  // namespace

// Blocks are summed in float about their own first row, and joined in double by Chan's rule.
void moments(Matrix<const float> x, size_t rows, size_t columns, double* mean, double* variance) {
  const size_t blocks = (rows + kBlockRows - 1) / kBlockRows;
  const Buffer<float> sums(blocks * columns), squares(blocks * columns);
  const auto block = [&](size_t i) { return x.data + i * kBlockRows * x.stride; };
  const auto height = [&](size_t i) { return std::min(kBlockRows, rows - i * kBlockRows); };
  parallel_for(blocks, kBlockRows * columns, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      kernels().dense->moments({block(i), x.stride}, height(i), columns, sums.data() + i * columns,
                               squares.data() + i * columns);
    }
  });
  std::fill_n(mean, columns, 0.0);
  std::fill_n(variance, columns, 0.0);
  for (size_t i = 0; i < blocks; ++i) {
    const double before = i * kBlockRows, n = height(i), share = n / (before + n), each = 1 / n;
    for (size_t j = 0; j < columns; ++j) {
      const double sum = sums[i * columns + j], gap = block(i)[j] + sum * each - mean[j];
      mean[j] += gap * share;
      variance[j] += squares[i * columns + j] - sum * sum * each + gap * gap * before * share;
    }
  }
  for (size_t j = 0; j < columns; ++j) variance[j] = variance[j] < 0 ? 0 : variance[j] / rows;
}

void normalize(const Norm& norm, size_t rows, float* y) {
  parallel_for(rows, norm.columns, [&](size_t begin, size_t end) {
    kernels().dense->normalize(norm, {begin, end}, y);
  });
}

void norm_sums(const Norm& norm, size_t rows, Matrix<const float> grad, float* sums) {
  const size_t blocks = (rows + kBlockRows - 1) / kBlockRows, n = kNormSums * norm.columns;
  const Buffer<float> by_block(blocks * n + 1);
  parallel_for(blocks, kBlockRows * n, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const Range own = {i * kBlockRows, std::min(rows, (i + 1) * kBlockRows)};
      kernels().dense->norm_sums(norm, grad, own, &by_block[i * n]);
    }
  });
  std::fill_n(sums, n, 0.0f);
  for (size_t i = 0; i < blocks; ++i) {
    for (size_t j = 0; j < n; ++j) sums[j] += by_block[i * n + j];
  }
}

void norm_backward(const Norm& norm, size_t rows, Matrix<const float> grad, const float* means,
                   float* out) {
  parallel_for(rows, kNormSums * norm.columns, [&](size_t begin, size_t end) {
    kernels().dense->norm_backward(norm, grad, means, {begin, end}, out);
  });
}

void pair_dots(Vectors v, size_t samples, std::span<const int64_t> places, Matrix<float> out) {
  for_pairs(v, samples, places, [&](Pairs pairs, Range range, float* scratch) {
    kernels().dense->pair_dots(v, pairs, out, range, scratch);
  });
}

void pair_dots_backward(Vectors v, size_t samples, std::span<const int64_t> places, View grad,
                        float* out) {
  for_pairs(v, samples, places, [&](Pairs pairs, Range range, float* scratch) {
    kernels().dense->pair_dots_backward(v, pairs, grad, out, range, scratch);
  });
}

void fm(Vectors v, size_t samples, float* out) {
  parallel_for(samples, v.count * v.dim,
               [&](size_t begin, size_t end) { kernels().dense->fm(v, out, {begin, end}); });
}

void fm_backward(Vectors v, size_t samples, View grad, float* out) {
  if (v.dim == 0) return;
  const Kernels& dense = *kernels().dense;
  const Buffer<float> rows(samples * v.dim);
  parallel_for(samples, v.count * v.dim, [&](size_t begin, size_t end) {
    dense.load(Element::kFloat, grad.data + begin * grad.row, grad.row, grad.column, end - begin,
               v.dim, &rows[begin * v.dim]);
    dense.fm_backward(v, rows.data(), out, {begin, end});
  });
}

}  // namespace longtail::dense
