// One feature's bags of keys, checked and made ready for pooling. No table is involved yet.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/buffer.h"
#include "kernels/kernels.h"
#include "keys/distinct.h"

namespace longtail {

enum class Mode { kSum, kMean, kSqrtn, kMax };

// The caller's arrays: the bags of all features, feature after feature.
struct Jagged {
  std::span<const int64_t> keys;
  const int64_t* offsets;  // features * bags + 1 of them. Null: each bag is one key.
  const float* weights;    // One for each key, or null.
  size_t bags;             // For each feature.
  std::span<const Distinct> distinct = {};  // For each feature, if worked out ahead.

  size_t keys_in(size_t feature) const;  // An estimate, safe on any offsets.
};

// Holds copies, so the caller's arrays may change afterwards. kMax ignores the weights.
struct Bags {
  Bags() = default;
  // Throws a Fault on offsets that fall or leave the keys.
  Bags(const Jagged& input, size_t feature, Mode mode, std::optional<int64_t> padding);

  Segments segments() const { return {starts.data(), distinct.slots.data(), scales.data()}; }
  size_t start(size_t bag) const { return starts.empty() ? bag : starts[bag]; }
  size_t terms() const { return distinct.slots.size(); }
  Buffer<int64_t> counted() const;  // How often each distinct key is in the bags.
  size_t input_position(size_t term) const { return first + (kept.empty() ? term : kept[term]); }

  size_t count = 0;
  size_t first = 0;  // Where this feature's keys begin in the input.
  Distinct distinct;
  Buffer<uint32_t> starts;  // Unallocated where every bag has exactly one key.
  Buffer<float> scales;     // Weight times the bag's factor; unallocated where all are 1.
  Buffer<float> factors;    // One over each bag's divisor, or 0; for kMean and kSqrtn.
  Buffer<int64_t> counts;   // Where repeated bags were dropped: what `counted` was before.
  Buffer<uint32_t> kept;    // Where padding was dropped: the input position of each term.

 private:
  void read_offsets(const Jagged& input, size_t feature);
  Buffer<int64_t> drop_padding(std::span<const int64_t> keys, int64_t padding);
  void divide(Mode mode);
};

}  // namespace longtail
