// One feature's pooled lookup in one table, and its backward pass.
#pragma once

#include <optional>

#include "lookup/bags.h"
#include "table/table.h"

namespace longtail {

struct LookupOptions {
  Mode mode = Mode::kSum;
  std::optional<float> max_norm;
  std::optional<int64_t> padding;
  bool training = false;      // Without a filter, a key with no row reads as its initial value.
  bool weight_grads = false;  // Keep what the weights' gradient needs.
};

// The rows that some keys have in any table of this placement.
struct Found {
  std::optional<uint64_t> placement;
  Buffer<uint32_t> rows;
  size_t absent = 0;
};

// Remembers what backward needs, so the table may change in between.
class Lookup {
 public:
  // Needs a read lock. Writes one row of `out` for each bag. `found`, unless null, is kept between
  // lookups of the same bags, and spares the probes where it fits the table.
  void forward(const Table& table, std::shared_ptr<const Bags> bags, const LookupOptions& options,
               Matrix<float> out, Found* found = nullptr);

  // Needs a write lock. Adds to the table's pending gradient, and may be repeated.
  void backward(Table& table, Matrix<const float> grads) const;

  // Adds the gradient of each of this feature's weights to `out`, which parallels the input.
  void weight_backward(Matrix<const float> grads, float* out) const;

  size_t cost() const { return (bags_->terms() + bags_->count) * (dim_ + 8); }

 private:
  size_t find(const Rows& rows, Found* found);
  Buffer<const float*> locate(const Table& table, size_t absent, bool keep_copies);
  void clip_copies();
  void pool_max(const float* const* vectors, Matrix<float> out);
  Buffer<float> sum_by_key(Matrix<const float> grads) const;
  void unclip(float* sums) const;

  size_t dim_ = 0;
  LookupOptions options_;
  std::shared_ptr<const Bags> bags_;
  Buffer<uint32_t> rows_;
  uint64_t epoch_ = 0;
  Buffer<float> copies_;      // Vectors that are not read from the table itself.
  Buffer<float> shrinks_;     // With max_norm: the factor that each key's vector was scaled by.
  Buffer<uint32_t> winners_;  // With kMax: which key gave each output.
};

}  // namespace longtail
