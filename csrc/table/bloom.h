// A counting Bloom filter that never fills up. docs/checkpoint-format.md specifies its bits.
#pragma once

#include <cstdint>
#include <span>

#include "base/region.h"
#include "table/changes.h"

namespace longtail {

struct BloomShape {
  size_t bits;    // In a counter: 1, 2, 4, 8 or 16.
  size_t hashes;  // Counters for each key, all in one cache line.
  size_t lines;   // In one generation of one bucket.
  size_t ids;     // That one generation of one bucket takes.
};

// Each hash bucket has two generations of counters. When the current one has taken its share of
// ids, the older is wiped and they swap. An id that comes again carries its count forward, so only
// ids that stay away for a whole generation are forgotten.
//
// The memory is an array of 64-byte lines: for each bucket a header, then both generations.
class Bloom {
 public:
  static constexpr size_t kWords = 8;  // In a line.

  Bloom() = default;
  explicit Bloom(BloomShape shape);

  size_t line_count() const { return shape_.lines ? kBuckets * (1 + 2 * shape_.lines) : 0; }
  size_t bytes() const { return line_count() * kWords * sizeof(uint64_t); }
  uint64_t* line(size_t number) const { return memory_.as<uint64_t>() + number * kWords; }
  const BloomShape& shape() const { return shape_; }

  // Never below the true count of a remembered id, up to the most that a counter holds. A key has
  // other counters in each `pass`.
  void estimate(std::span<const int64_t> keys, int64_t pass, int64_t* counts) const;
  // Raises these distinct keys' estimates to `totals`. The result does not depend on their order.
  void raise(std::span<const int64_t> keys, int64_t pass, const int64_t* totals, int64_t clock);

  ChangeLog changes;  // Of line numbers.

 private:
  static constexpr size_t kBuckets = 1024;

  struct Place {
    uint32_t bucket;
    uint32_t offset;  // Of the key's line within a generation.
    uint64_t hash;
  };

  Place place_of(int64_t key, int64_t pass) const;
  size_t header_of(size_t bucket) const { return bucket * (1 + 2 * shape_.lines); }
  size_t line_of(const Place& place, uint64_t generation) const {
    return header_of(place.bucket) + 1 + (generation & 1) * shape_.lines + place.offset;
  }
  template <class Visit>
  void for_counters(uint64_t hash, const Visit& visit) const;
  uint64_t least(size_t line_number, uint64_t hash) const;
  void rotate(size_t bucket);

  BloomShape shape_ = {};
  Region memory_;
};

}  // namespace longtail
