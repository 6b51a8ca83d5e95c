// Removes the duplicates from a batch of keys, so that a table sees each key once.
#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.h"

namespace longtail {

// The most keys, and the most bags, that one call takes: positions are 32-bit.
constexpr size_t kMaxBatch = size_t{1} << 30;

struct Distinct {
  Distinct() = default;
  explicit Distinct(std::span<const int64_t> batch);

  Buffer<int64_t> keys;    // In order of first appearance.
  Buffer<uint32_t> slots;  // batch[i] == keys[slots[i]].
};

}  // namespace longtail
