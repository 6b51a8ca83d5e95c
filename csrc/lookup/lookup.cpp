#include "lookup/lookup.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/dispatch.h"
#include "lookup/weights.h"

namespace longtail {

void Lookup::forward(const Table& table, std::shared_ptr<const Bags> bags,
                     const LookupOptions& options, Matrix<float> out, Found* found) {
  dim_ = table.dim;
  options_ = options;
  bags_ = std::move(bags);
  const bool keep_copies = options.max_norm || options.weight_grads;
  const Buffer<const float*> vectors = locate(table, find(table.rows, found), keep_copies);
  if (options.max_norm) clip_copies();
  if (options.mode == Mode::kMax) {
    pool_max(vectors.data(), out);
  } else {
    parallel_for(bags_->count, cost() / std::max<size_t>(bags_->count, 1), [&](size_t a, size_t b) {
      kernels().pool(bags_->segments(), vectors.data(), dim_, out, a, b);
    });
  }
  if (!keep_copies) copies_ = {};
}

// Sets each distinct key's row, and returns how many have none.
size_t Lookup::find(const Rows& rows, Found* found) {
  epoch_ = rows.epoch();
  if (found && found->placement == rows.placement()) {
    rows.store.check();
    rows_ = Buffer<uint32_t>({found->rows.data(), found->rows.size()});
    return found->absent;
  }
  rows_.resize(bags_->distinct.keys.size());
  const size_t absent = rows.find(bags_->distinct.keys, rows_.data());
  if (found) *found = {rows.placement(), Buffer<uint32_t>({rows_.data(), rows_.size()}), absent};
  return absent;
}

// Returns the address of each distinct key's vector.
Buffer<const float*> Lookup::locate(const Table& table, size_t absent, bool keep_copies) {
  const Buffer<int64_t>& keys = bags_->distinct.keys;
  const size_t n = keys.size();
  const RowStore& store = table.rows.store;
  const bool copy_all = keep_copies || store.dtype() != Dtype::kFloat32 || store.tiers();
  const bool initialise = options_.training && table.settings.min_count == 0;
  const size_t copied = copy_all ? n : absent;
  copies_.resize(copied * dim_);
  Buffer<const float*> vectors(n);
  Buffer<uint32_t> slots(copied + 1);
  const Strided<void> values = store.resident().values;
  for (size_t k = 0, j = 0; k < n; ++k) {
    const bool copy = copy_all | (rows_[k] == kNoRow);
    const float* places[] = {static_cast<float*>(values.at(copy ? 0 : rows_[k])),
                             copies_.data() + j * dim_};
    vectors[k] = places[copy];             // Indexed, since a branch would be mispredicted.
    __builtin_prefetch(vectors[k], 0, 2);  // Back to back, the waits for memory overlap.
    slots[j] = k;
    j += copy;
  }
  const auto fill = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    constexpr size_t kAhead = 16;
    Initialiser initialiser(table, Initialiser::kFloat32);
    const auto decode = kernels().decode;
    for (size_t j = begin; j < end; ++j) {
      if (at && j + kAhead < end && at[j + kAhead] != kNoRow) {
        __builtin_prefetch(block.values.at(at[j + kAhead]));
      }
      float* copy = copies_.data() + j * dim_;
      if (at && at[j] != kNoRow) {
        decode(store.dtype(), block.values.at(at[j]), copy, dim_);
      } else if (initialise) {
        initialiser.write(keys[slots[j]], copy);
      } else {
        std::fill_n(copy, dim_, 0.0f);
      }
    }
  };
  if (copy_all) {
    store.visit(rows_, RowStore::kLookUp, 2 * dim_, fill);
  } else {  // Only keys that have no row.
    parallel_for(copied, 2 * dim_, [&](size_t a, size_t b) { fill({}, nullptr, a, b); });
  }
  return vectors;
}

void Lookup::clip_copies() {
  const float limit = *options_.max_norm;
  shrinks_.resize(rows_.size());
  for (size_t k = 0; k < rows_.size(); ++k) {
    const std::span copy(copies_.data() + k * dim_, dim_);
    const float norm = std::sqrt(kernels().dot(copy.data(), copy.data(), dim_));
    const float shrink = shrinks_[k] = norm > limit ? limit / norm : 1;
    for (float& value : copy) value *= shrink;
  }
}

// The first of equal values wins, as in torch.
void Lookup::pool_max(const float* const* vectors, Matrix<float> out) {
  winners_.resize(bags_->count * dim_);
  parallel_for(bags_->count, cost() / std::max<size_t>(bags_->count, 1), [&](size_t a, size_t b) {
    for (size_t bag = a; bag < b; ++bag) {
      const size_t dim = dim_, first = bags_->start(bag), end = bags_->start(bag + 1);
      float* best = out.data + bag * out.stride;
      uint32_t* winners = winners_.data() + bag * dim;
      std::fill_n(best, dim, 0.0f);
      std::fill_n(winners, dim, kNoRow);
      for (size_t i = first; i < end; ++i) {
        const uint32_t slot = bags_->distinct.slots[i];
        const float* vector = vectors[slot];
        for (size_t c = 0; c < dim; ++c) {
          const bool wins = (i == first) | (vector[c] > best[c]);
          winners[c] = wins ? slot : winners[c];
          best[c] = wins ? vector[c] : best[c];
        }
      }
    }
  });
}

void Lookup::backward(Table& table, Matrix<const float> grads) const {
  const size_t n = rows_.size();
  const Buffer<int64_t> own = bags_->counts.empty() ? bags_->counted() : Buffer<int64_t>();
  const Buffer<int64_t>& counts = own.empty() ? bags_->counts : own;
  Contribution contribution = {bags_->distinct.keys, rows_.data(), epoch_,         counts.data(),
                               bags_->segments(),    bags_->count, bags_->terms(), grads};
  Buffer<float> sums;
  Buffer<uint32_t> identity;
  if (options_.mode == Mode::kMax || options_.max_norm) {  // Not a plain sum of the bags' rows.
    sums = sum_by_key(grads);
    if (options_.max_norm) unclip(sums.data());
    identity.resize(n);
    std::iota(identity.begin(), identity.end(), 0);
    contribution.bags = {nullptr, identity.data(), nullptr};
    contribution.bag_count = contribution.term_count = n;
    contribution.grads = {sums.data(), dim_};
  }
  table.gradient.add(contribution, dim_);
}

Buffer<float> Lookup::sum_by_key(Matrix<const float> grads) const {
  Buffer<float> sums(rows_.size() * dim_, 0.0f);
  if (options_.mode != Mode::kMax) {
    kernels().scatter(bags_->segments(), bags_->count, grads, dim_, sums.data(), 0, rows_.size());
    return sums;
  }
  for (size_t bag = 0; bag < bags_->count; ++bag) {
    for (size_t c = 0; c < dim_; ++c) {
      const uint32_t winner = winners_[bag * dim_ + c];
      if (winner != kNoRow) sums[winner * dim_ + c] += grads.data[bag * grads.stride + c];
    }
  }
  return sums;
}

// A clipped vector keeps its length, so only the gradient across it reaches the row.
void Lookup::unclip(float* sums) const {
  const float limit = *options_.max_norm;
  for (size_t k = 0; k < rows_.size(); ++k) {
    if (shrinks_[k] == 1) continue;
    const float* clipped = copies_.data() + k * dim_;
    float* sum = sums + k * dim_;
    const float along = kernels().dot(clipped, sum, dim_) / limit / limit;
    for (size_t c = 0; c < dim_; ++c) sum[c] = shrinks_[k] * (sum[c] - along * clipped[c]);
  }
}

void Lookup::weight_backward(Matrix<const float> grads, float* out) const {
  if (!options_.weight_grads) return;
  const Buffer<float> dots(bags_->terms());
  parallel_for(bags_->count, cost() / std::max<size_t>(bags_->count, 1), [&](size_t a, size_t b) {
    for (size_t bag = a; bag < b; ++bag) {
      for (size_t i = bags_->start(bag), end = bags_->start(bag + 1); i < end; ++i) {
        dots[i] = kernels().dot(copies_.data() + bags_->distinct.slots[i] * dim_,
                                grads.data + bag * grads.stride, dim_);
      }
      add_weight_grads(*bags_, bag, options_.mode, dots.data(), out);
    }
  });
}

}  // namespace longtail
