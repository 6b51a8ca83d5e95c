// The gradient that backward calls have left on a table, until a step consumes it.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "base/buffer.h"
#include "kernels/kernels.h"
#include "table/index.h"

namespace longtail {

struct StepSettings;

// What one lookup's backward adds. Nothing here is kept past Gradient::add.
struct Contribution {
  std::span<const int64_t> keys;  // Distinct.
  const uint32_t* rows;           // Where each key was found, when the table's epoch was...
  uint64_t epoch;                 // ...this.
  const int64_t* counts;
  Segments bags;  // Their sources number `keys`.
  size_t bag_count;
  size_t term_count;
  Matrix<const float> grads;  // One row for each bag.
};

// Where rows that this step creates should start from, instead of their initial values.
struct Proposals {
  Buffer<int64_t> keys;  // They may repeat.
  Buffer<float> values;
  Buffer<bool> forced;  // Admit it whatever its count.

  void add(int64_t key, std::span<const float> start, bool is_forced);  // Wholly or not at all.
};

// A key's terms are summed one by one in order of arrival, so a batch gives the same bits whole or
// in pieces. Where the bags' gradients are smaller than the keys' sums would be, they are kept
// instead, and the step sums each key in registers as it updates the row.
class Gradient {
 public:
  void add(const Contribution& contribution, size_t dim);

  // Whether every key's scaled sum is a number of magnitude at most `limit`.
  bool is_within(float limit, size_t dim);

  // The sum of all squares, the same for any order of the keys.
  double squared_norm(size_t dim);

  // A row for each key, before `scale`. It holds until the next add().
  const float* sums(size_t dim) {
    sum_deferred(dim);
    return values_.data();
  }

  // Points the gradient fields of `update` at this.
  void describe(Update& update) const;

  bool reached = false;  // By a backward call, even one without keys.
  Buffer<int64_t> keys;
  Buffer<int64_t> counts;
  Buffer<uint32_t> rows;  // Or kNoRow. They hold as long as the table's epoch is `epoch`.
  uint64_t epoch = 0;
  float scale = 1;  // From clipping.
  Proposals proposals;
  // Set for one step where the sums are on a device, and not here. It stands in for the rule: the
  // rows exist and are counted by then, and any shrink comes after. False puts eviction off.
  std::function<bool(const StepSettings&, bool shrinks)> elsewhere;

 private:
  bool is_deferred() const { return !sources_.empty(); }
  void defer(const Contribution& contribution, size_t dim);
  void sum_deferred(size_t dim);
  Buffer<uint32_t> merge_keys(const Contribution& contribution);

  Buffer<float> values_;  // A row for each key; or, while deferred, for each bag.
  Buffer<uint32_t> starts_, sources_;
  Buffer<float> scales_;
  Index slots_;  // Key to position, built only when a second contribution comes.
};

}  // namespace longtail
