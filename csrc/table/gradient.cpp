#include "table/gradient.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail {
namespace {

void scatter(const Contribution& c, Segments bags, size_t dim, float* sums, size_t slots) {
  // Every task reads all the terms, so there are no more tasks than threads.
  const size_t tasks = std::clamp<size_t>(c.term_count * dim / (8 * kTaskCost), 1, thread_budget());
  run_tasks(tasks, [&](size_t task) {
    kernels().scatter(bags, c.bag_count, c.grads, dim, sums, slots * task / tasks,
                      slots * (task + 1) / tasks);
  });
}

float max_abs(const Buffer<float>& values) {
  return kernels().max_abs(values.data(), values.size());
}

}  // namespace

void Proposals::add(int64_t key, std::span<const float> start, bool is_forced) {
  const size_t room = std::bit_ceil(keys.size() + 1);
  keys.reserve(room);
  forced.reserve(room);
  values.reserve(room * start.size());
  keys.push_back(key);
  forced.push_back(is_forced);
  for (float value : start) values.push_back(value);
}

void Gradient::add(const Contribution& c, size_t dim) {
  reached = true;
  const size_t n = c.keys.size();
  if (n == 0) return;
  if (keys.empty()) {
    Gradient first;  // Built aside, so that running out of memory leaves this one whole.
    first.reached = true;
    first.keys = Buffer<int64_t>(c.keys);
    first.counts = Buffer<int64_t>({c.counts, n});
    first.rows = Buffer<uint32_t>({c.rows, n});
    first.epoch = c.epoch;
    if (n * dim > c.bag_count * dim + 2 * c.term_count) {
      first.defer(c, dim);
    } else {
      first.values_ = Buffer<float>(n * dim, 0.0f);
      scatter(c, c.bags, dim, first.values_.data(), n);
    }
    first.proposals = std::move(proposals);
    *this = std::move(first);
    return;
  }
  sum_deferred(dim);
  if (const float factor = std::exchange(scale, 1.0f); factor != 1) {
    for (float& value : values_) value *= factor;
  }
  const size_t old_size = values_.size();
  values_.reserve(old_size + n * dim);
  Buffer<uint32_t> sources(c.term_count);
  const Buffer<uint32_t> slots = merge_keys(c);
  values_.resize(keys.size() * dim);
  std::fill(values_.begin() + old_size, values_.end(), 0.0f);
  for (size_t i = 0; i < c.term_count; ++i) sources[i] = slots[c.bags.sources[i]];
  scatter(c, {c.bags.starts, sources.data(), c.bags.scales}, dim, values_.data(), keys.size());
}

// Returns the position here of each of the contribution's keys, appending the new ones.
Buffer<uint32_t> Gradient::merge_keys(const Contribution& c) {
  const size_t n = c.keys.size();
  const size_t indexed = slots_.size();
  Buffer<uint32_t> positions(keys.size() - indexed);
  std::iota(positions.begin(), positions.end(), indexed);
  slots_.reserve(positions.size());
  slots_.insert({keys.begin() + indexed, keys.end()}, positions.data());
  Buffer<uint32_t> slots(n);
  const size_t total = keys.size() + slots_.find(c.keys, slots.data());
  keys.reserve(total);
  counts.reserve(total);
  rows.reserve(total);
  epoch = std::min(epoch, c.epoch);
  for (size_t k = 0; k < n; ++k) {
    if (slots[k] == kNoRow) {
      slots[k] = keys.size();
      keys.push_back(c.keys[k]);
      counts.push_back(0);
      rows.push_back(c.rows[k]);
    }
    counts[slots[k]] += c.counts[k];
  }
  return slots;
}

// A stable counting sort turns "the keys of each bag" into "the bags of each key".
void Gradient::defer(const Contribution& c, size_t dim) {
  values_.resize(c.bag_count * dim);
  sources_.resize(c.term_count);
  if (c.bags.scales) scales_.resize(c.term_count);
  starts_.resize(keys.size() + 1);
  uint32_t* next = starts_.data() + 1;  // Each cursor ends where the next key starts.
  starts_[0] = 0;
  for (size_t k = 0, start = 0; k < keys.size(); start += counts[k++]) next[k] = start;
  for (size_t bag = 0; bag < c.bag_count; ++bag) {
    std::copy_n(c.grads.data + bag * c.grads.stride, dim, values_.data() + bag * dim);
    for (size_t i = c.bags.starts[bag], end = c.bags.starts[bag + 1]; i < end; ++i) {
      const uint32_t position = next[c.bags.sources[i]]++;
      sources_[position] = bag;
      if (c.bags.scales) scales_[position] = c.bags.scales[i];
    }
  }
}

void Gradient::sum_deferred(size_t dim) {
  if (!is_deferred()) return;
  Buffer<const float*> bags(values_.size() / dim);
  for (size_t bag = 0; bag < bags.size(); ++bag) bags[bag] = values_.data() + bag * dim;
  Buffer<float> sums(keys.size() * dim);
  parallel_for(keys.size(), dim, [&](size_t begin, size_t end) {
    kernels().pool({starts_.data(), sources_.data(), scales_.data()}, bags.data(), dim,
                   {sums.data(), dim}, begin, end);
  });
  values_ = std::move(sums);
  sources_ = {};
}

bool Gradient::is_within(float limit, size_t dim) {
  if (is_deferred()) {
    // A bound on any sum settles nearly every step without summing.
    const double term = double{max_abs(values_)} * (scales_.empty() ? 1 : max_abs(scales_));
    if (2 * term * sources_.size() <= limit && scale <= 1) return true;
    sum_deferred(dim);
  }
  return max_abs(values_) * scale <= limit;
}

double Gradient::squared_norm(size_t dim) {
  sum_deferred(dim);
  // Integer sums are exact, so the keys' mantissas are added up by exponent.
  uint64_t mantissas[256] = {};
  for (size_t k = 0; k < keys.size(); ++k) {
    const float squares = kernels().dot(&values_[k * dim], &values_[k * dim], dim);
    if (!std::isfinite(squares)) return squares;
    const auto bits = std::bit_cast<uint32_t>(squares);
    mantissas[std::max(bits >> 23, 1u)] += (bits & 0x7fffff) | (bits >> 23 ? 0x800000 : 0);
  }
  double total = 0;
  for (int exponent = 1; exponent < 255; ++exponent) {
    if (mantissas[exponent]) total += std::ldexp(mantissas[exponent], exponent - 150);
  }
  return total * scale * scale;
}

void Gradient::describe(Update& update) const {
  update.rows = rows.data();
  update.counts = counts.data();
  update.terms =
      is_deferred() ? Segments{starts_.data(), sources_.data(), scales_.data()} : Segments{};
  update.grads = values_.data();
  update.grad_scale = scale;
}

}  // namespace longtail
