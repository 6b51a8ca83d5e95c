#include "dense/repeats.h"

#include <cstring>
#include <numeric>

#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::dense {
namespace {

using Field = DistinctBags::Field;

constexpr size_t kCachedFloats = 128 * 1024;  // About half of an L2 cache.
constexpr size_t kGroupVectors = 768;         // Whose products are added to the rows together.
constexpr size_t kChunk = 24;                 // Vectors whose summed gradients fit the L1 cache.

// A call to memmove would take longer than so short a copy.
void copy_rows(Matrix<const float> from, size_t rows, size_t columns, Matrix<float> to) {
  for (; rows > 0; --rows, from.data += from.stride, to.data += to.stride) {
    size_t i = 0;
    for (; i + 16 <= columns; i += 16) std::memcpy(to.data + i, from.data + i, 16 * sizeof(float));
    if (i < columns) std::copy(from.data + i, from.data + columns, to.data + i);
  }
}

std::vector<Picks> picks_of(const Repeats& vectors) {
  std::vector<Picks> picks;
  for (const Field& field : vectors.bags.fields()) {
    picks.push_back({vectors.of(field), field.slots.data()});
  }
  return picks;
}

// Calls body(field's number, its part of `out`), once that part is zero.
template <class Body>
void for_fields(const Repeats& out, const Body& body) {
  const auto fields = out.bags.fields();
  parallel_for(fields.size(), out.bags.rows() * (out.dim + 4), [&](size_t begin, size_t end) {
    for (size_t f = begin; f < end; ++f) {
      std::fill_n(out.of(fields[f]), fields[f].size * out.dim, 0.0f);
      body(f, out.of(fields[f]));
    }
  });
}

// For each of a field's vectors, the rows that have it, in order.
struct Groups {
  Groups() = default;
  explicit Groups(const Field& field) : starts(field.size + 2, 0), rows(field.slots.size()) {
    for (const uint32_t slot : field.slots) ++starts[slot + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t row = 0; row < rows.size(); ++row) rows[starts[field.slots[row] + 1]++] = row;
  }
  Buffer<uint32_t> starts, rows;
};

}  // namespace

void expand(const Repeats& vectors, bool summed, Matrix<float> out) {
  const std::vector<Picks> picks = picks_of(vectors);
  parallel_for(vectors.bags.rows(), picks.size() * (vectors.dim + 4), [&](size_t a, size_t b) {
    const Kernels& dense = *kernels().dense;
    if (!summed) return dense.lay_out_picks(picks.data(), picks.size(), {a, b}, vectors.dim, out);
    dense.add_picks(picks.data(), picks.size(), {a, b}, vectors.dim, {}, out);
  });
}

void expand_backward(Matrix<const float> grad, bool summed, const Repeats& out) {
  for_fields(out, [&](size_t f, float* sums) {
    const Field& field = out.bags.fields()[f];
    kernels().scatter({nullptr, field.slots.data(), nullptr}, out.bags.rows(),
                      {grad.data + (summed ? 0 : f * out.dim), grad.stride}, out.dim, sums, 0,
                      field.size);
  });
}

void fm(const Repeats& vectors, float* sums, float* out) {
  const std::vector<Picks> picks = picks_of(vectors);
  parallel_for(vectors.bags.rows(), picks.size() * vectors.dim, [&](size_t begin, size_t end) {
    kernels().dense->picked_fm(picks.data(), picks.size(), {begin, end}, vectors.dim, sums, out);
  });
}

void fm_backward(const Repeats& vectors, const float* sums, const float* grad, float* out) {
  const std::vector<Picks> picks = picks_of(vectors);
  for_fields({vectors.bags, out, vectors.dim}, [&](size_t f, float* own) {
    kernels().dense->picked_fm_backward(picks[f], vectors.bags.rows(), vectors.dim, sums, grad,
                                        own);
  });
}

// A task takes some columns of the output. It multiplies the vectors of a few fields at a time,
// and adds those products to the rows that have them.
void Linear::forward(const float* bias, Matrix<float> out) const {
  const Kernels& dense = *kernels().dense;
  const auto fields = vectors.bags.fields();
  const size_t rows = vectors.bags.rows(), dim = vectors.dim, looked_up = fields.size() * dim;
  size_t width = 64;
  while (width > 16 && (rows * width > kCachedFloats || outputs < width * thread_budget())) {
    width /= 2;
  }
  run_tasks((outputs + width - 1) / width, [&](size_t task) {
    const size_t left = task * width, n = std::min(width, outputs - left);
    const size_t inputs = looked_up + other_columns;
    const Buffer<float> turned(inputs * n + 1), sums(rows * n);
    const Buffer<float> products(std::max(kGroupVectors, rows) * n);
    dense.transpose({weight.data + left * weight.stride, weight.stride}, n, inputs,
                    {turned.data(), n});
    if (bias) copy_rows({bias + left, 0}, rows, n, {sums.data(), n});
    dense.small_multiply({others.data, others.stride, 1}, {&turned[looked_up * n], n},
                         {sums.data(), n}, rows, n, other_columns, bias);
    std::vector<Picks> group;
    for (size_t f = 0, used = 0; f < fields.size(); ++f) {
      dense.small_multiply({vectors.of(fields[f]), dim, 1}, {&turned[f * dim * n], n},
                           {&products[used * n], n}, fields[f].size, n, dim, false);
      group.push_back({&products[used * n], fields[f].slots.data()});
      used += fields[f].size;
      const bool last = f + 1 == fields.size();
      if (!last && used + fields[f + 1].size <= kGroupVectors) continue;
      dense.add_picks(group.data(), group.size(), {0, rows}, n, {sums.data(), n},
                      last ? Matrix<float>{out.data + left, out.stride} : Matrix{sums.data(), n});
      group.clear();
      used = 0;
    }
  });
}

// Every field reads all of the output's gradient, so that is taken in blocks of columns which fit
// the cache. A task has one field, or the other columns. It sums the block by vector, and
// multiplies those sums both ways.
void Linear::backward(Matrix<const float> grad, float* vector_grads,
                      Matrix<float> weight_grad) const {
  const Kernels& dense = *kernels().dense;
  const auto fields = vectors.bags.fields();
  const size_t rows = vectors.bags.rows(), dim = vectors.dim;
  const size_t most = std::min(outputs, std::max<size_t>(kCachedFloats / rows / 64, 1) * 64);
  std::vector<size_t> order(fields.size() + (other_columns > 0));
  std::iota(order.begin(), order.end(), 0);
  const auto size_of = [&](size_t f) { return f < fields.size() ? fields[f].size : rows; };
  std::ranges::stable_sort(order, std::greater(), size_of);  // So that threads end together.
  std::vector<Groups> groups(fields.size());
  const Buffer<float> block(rows * most);
  for (size_t left = 0; left < outputs; left += most) {
    const size_t n = std::min(most, outputs - left);
    parallel_for(rows, n, [&](size_t begin, size_t end) {
      copy_rows({grad.data + begin * grad.stride + left, grad.stride}, end - begin, n,
                {&block[begin * n], n});
    });
    run_tasks(order.size(), [&](size_t task) {
      const size_t f = order[task], width = f < fields.size() ? dim : other_columns;
      const Buffer<float> turned(width * n, 0.0f);
      if (f < fields.size()) {
        if (left == 0) groups[f] = Groups(fields[f]);
        const Buffer<float> own(n * dim), sums(kChunk * n);
        copy_rows({weight.data + left * weight.stride + f * dim, weight.stride}, n, dim,
                  {own.data(), dim});
        for (size_t top = 0; top < fields[f].size; top += kChunk) {
          const size_t m = std::min(kChunk, fields[f].size - top);
          const size_t at = (fields[f].first + top) * dim;
          dense.sum_rows({block.data(), n}, &groups[f].starts[top], groups[f].rows.data(), m, n,
                         sums.data());
          dense.small_multiply({sums.data(), n, 1}, {own.data(), dim}, {vector_grads + at, dim}, m,
                               dim, n, left > 0);
          dense.small_multiply({vectors.data + at, 1, dim}, {sums.data(), n}, {turned.data(), n},
                               dim, n, m, true);
        }
      }
      for (size_t top = 0; f == fields.size() && top < rows; top += kChunk) {
        dense.small_multiply({others.data + top * others.stride, 1, others.stride},
                             {&block[top * n], n}, {turned.data(), n}, width, n,
                             std::min(kChunk, rows - top), true);
      }
      dense.transpose({turned.data(), n}, width, n,
                      {weight_grad.data + left * weight_grad.stride + f * dim, weight_grad.stride});
    });
  }
}

}  // namespace longtail::dense
