#include "dense/repeats.h"

#include <cstring>
#include <numeric>

#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::dense {
namespace {

constexpr uint32_t kUnseen = UINT32_MAX;
constexpr size_t kColumns = 64;        // Of the output, for one task of the forward pass.
constexpr size_t kGroupVectors = 768;  // Whose products for those columns fit the L2 cache.
constexpr size_t kChunk = 24;          // Vectors whose summed gradients fit the L1 cache.

// A call to memmove would take longer than so short a copy.
void copy_vector(const float* from, size_t dim, float* to) {
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) std::memcpy(to + i, from + i, 8 * sizeof(float));
  if (i < dim) std::copy(from + i, from + dim, to + i);
}

// `to` is `from` transposed.
void transpose(Matrix<const float> from, size_t rows, size_t columns, Matrix<float> to) {
  for (size_t top = 0; top < rows; top += 16) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = top; row < std::min(rows, top + 16); ++row) {
        to.data[column * to.stride + row] = from.data[row * from.stride + column];
      }
    }
  }
}

}  // namespace

Repeats::Repeats(const Jagged& input, std::span<const size_t> features)
    : rows_(input.bags), fields_(features.size()), firsts_{0} {
  parallel_for(features.size(), 8 * rows_, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const Bags bags(input, features[i], Mode::kSum, std::nullopt);
      const size_t empty = bags.distinct.keys.size();
      Buffer<uint32_t> numbers(empty + 1, kUnseen), counts(rows_ + 1, 0);
      Field& field = fields_[i];
      field.slots.resize(rows_);
      uint32_t size = 0;
      for (size_t row = 0; row < rows_; ++row) {
        const size_t first = bags.start(row), keys = bags.start(row + 1) - first;
        const bool alone = keys > 1 || (keys && !bags.scales.empty() && bags.scales[first] != 1);
        uint32_t own = kUnseen;
        uint32_t& number = alone ? own : numbers[keys ? bags.distinct.slots[first] : empty];
        const bool is_new = number == kUnseen;
        number = is_new ? size : number;
        size += is_new;
        ++counts[(field.slots[row] = number) + 1];
      }
      field.starts.resize(size + 1);
      std::partial_sum(counts.begin(), counts.begin() + size + 1, counts.begin());
      std::copy_n(counts.begin(), size + 1, field.starts.begin());
      field.rows.resize(rows_);
      for (size_t row = 0; row < rows_; ++row) field.rows[counts[field.slots[row]]++] = row;
    }
  });
  for (const Field& field : fields_) firsts_.push_back(firsts_.back() + field.size());
}

void Repeats::gather(size_t f, const Layer& layer, Range vectors, float* out) const {
  for (size_t i = vectors.begin; i < vectors.end; ++i, out += layer.dim) {
    const size_t row = fields_[f].rows[fields_[f].starts[i]];
    copy_vector(layer.vectors.data + row * layer.vectors.stride + f * layer.dim, layer.dim, out);
  }
}

// A task takes some columns of the output. It multiplies the vectors of a few fields at a time,
// and adds those products to the rows that have them.
void Repeats::forward(const Layer& layer, const float* bias, Matrix<float> out) const {
  const Kernels& dense = *kernels().dense;
  const size_t dim = layer.dim, looked_up = fields() * dim;
  const Buffer<float> vectors(distinct() * dim + 1);
  parallel_for(fields(), rows_ * dim / 4, [&](size_t begin, size_t end) {
    for (size_t f = begin; f < end; ++f) {
      gather(f, layer, {0, fields_[f].size()}, &vectors[firsts_[f] * dim]);
    }
  });
  run_tasks((layer.outputs + kColumns - 1) / kColumns, [&](size_t task) {
    const size_t left = task * kColumns, n = std::min(kColumns, layer.outputs - left);
    const size_t inputs = looked_up + layer.other_columns;
    const Buffer<float> weight(inputs * n + 1), sums(rows_ * n);
    const Buffer<float> products(std::max(kGroupVectors, rows_) * n);
    transpose({layer.weight.data + left * layer.weight.stride, layer.weight.stride}, n, inputs,
              {weight.data(), n});
    for (size_t row = 0; bias && row < rows_; ++row) copy_vector(bias + left, n, &sums[row * n]);
    dense.small_multiply({layer.others.data, layer.others.stride, 1}, {&weight[looked_up * n], n},
                         {sums.data(), n}, rows_, n, layer.other_columns, bias);
    std::vector<Picks> group;
    for (size_t f = 0, used = 0; f < fields(); ++f) {
      const size_t size = fields_[f].size();
      dense.small_multiply({&vectors[firsts_[f] * dim], dim, 1}, {&weight[f * dim * n], n},
                           {&products[used * n], n}, size, n, dim, false);
      group.push_back({&products[used * n], fields_[f].slots.data()});
      used += size;
      if (f + 1 < fields() && used + fields_[f + 1].size() <= kGroupVectors) continue;
      dense.add_picks(group.data(), group.size(), rows_, n, sums.data());
      group.clear();
      used = 0;
    }
    for (size_t row = 0; row < rows_; ++row) {
      copy_vector(&sums[row * n], n, out.data + row * out.stride + left);
    }
  });
}

// A job takes one field, or the other columns. It sums the output's gradient by vector, and
// multiplies those sums both ways while they are in the cache.
void Repeats::backward(const Layer& layer, Matrix<const float> grad, float* vector_grads,
                       Matrix<float> weight_grad) const {
  const Kernels& dense = *kernels().dense;
  const size_t n = layer.outputs;
  std::vector<size_t> order(fields() + 1);  // The largest first, so that threads end together.
  std::iota(order.begin(), order.end(), 0);
  const auto size_of = [&](size_t f) { return f < fields() ? fields_[f].size() : rows_; };
  std::ranges::stable_sort(order, std::greater(), size_of);
  run_tasks(order.size(), [&](size_t task) {
    const size_t f = order[task], left = f * layer.dim;
    const size_t width = f < fields() ? layer.dim : layer.other_columns;
    if (width == 0) return;
    const Buffer<float> weight(n * width), turned(width * n, 0.0f);
    for (size_t j = 0; j < n; ++j) {
      copy_vector(layer.weight.data + j * layer.weight.stride + left, width, &weight[j * width]);
    }
    const Buffer<float> sums(kChunk * n), vectors(kChunk * width);
    for (size_t top = 0; top < size_of(f); top += kChunk) {
      const size_t m = std::min(kChunk, size_of(f) - top);
      Matrix<const float> summed = {grad.data + top * grad.stride, grad.stride};
      View x = {layer.others.data + top * layer.others.stride, 1, layer.others.stride};
      if (f < fields()) {
        dense.sum_rows(grad, &fields_[f].starts[top], fields_[f].rows.data(), m, n, sums.data());
        dense.small_multiply({sums.data(), n, 1}, {weight.data(), width},
                             {vector_grads + (firsts_[f] + top) * width, width}, m, width, n,
                             false);
        gather(f, layer, {top, top + m}, vectors.data());
        summed = {sums.data(), n};
        x = {vectors.data(), 1, width};
      }
      dense.small_multiply(x, summed, {turned.data(), n}, width, n, m, true);
    }
    transpose({turned.data(), n}, width, n, {weight_grad.data + left, weight_grad.stride});
  });
}

void Repeats::add_to_first_rows(const float* vector_grads, size_t dim, Matrix<float> grads) const {
  parallel_for(fields(), rows_ * dim / 4, [&](size_t begin, size_t end) {
    for (size_t f = begin; f < end; ++f) {
      const Field& field = fields_[f];
      for (size_t i = 0; i < field.size(); ++i) {
        const float* __restrict from = vector_grads + (firsts_[f] + i) * dim;
        float* __restrict to = grads.data + field.rows[field.starts[i]] * grads.stride + f * dim;
        for (size_t j = 0; j < dim; ++j) to[j] += from[j];
      }
    }
  });
}

}  // namespace longtail::dense
