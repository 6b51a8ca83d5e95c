// A hash map from any int64 to a row number, which grows without ever pausing for long.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/hash.h"
#include "base/region.h"
#include "kernels/kernels.h"

namespace longtail {

// Const calls may run side by side; any other needs the index to itself.
//
// A key's home bucket rises with its hash, so growth can sweep the old buckets from left to right
// into a larger array, a few with each insert. Keys whose old home is before the sweep's cursor
// live in the new array. Old pages are freed as new ones are touched, so growth has no peak.
class Index {
 public:
  size_t size() const { return size_; }
  size_t bytes() const;

  // Writes each key's row, or kNoRow. Returns how many were absent.
  size_t find(std::span<const int64_t> keys, uint32_t* rows) const;

  // Asks for the cache line that `find` will read first.
  void prefetch(int64_t key) const {
    if (size_ > 0) __builtin_prefetch(home_of(key));
  }

  // Does all the allocation and growth that the next `extra` inserts need.
  void reserve(size_t extra);
  // Room must be reserved. Returns false if a key was not new, which spoils the index.
  bool insert(std::span<const int64_t> keys, const uint32_t* rows);
  // Writes each key's row, or kNoRow.
  void erase(std::span<const int64_t> keys, uint32_t* rows);

 private:
  static constexpr int kSlots = 5;

  // One cache line. All zeros is empty, so no key is reserved and fresh pages need no setup.
  struct alignas(64) Bucket {
    int64_t keys[kSlots];
    uint32_t rows[kSlots];  // Row + 1, or 0 for a free slot.
    uint16_t size;          // The first this many slots are in use.
    uint16_t passed;        // How many keys found this bucket full and live further on.
  };

  // Probes never wrap: spare buckets follow the `homes` that hashes map to.
  struct Level {
    Region memory;
    size_t homes = 0;
    size_t buckets = 0;

    Bucket* home(uint64_t hash) const { return memory.as<Bucket>() + scale_hash(hash, homes); }
    Bucket* end() const { return memory.as<Bucket>() + buckets; }
  };

  // A key on its way in. It is placed from `bucket` on, and only by this thread before `limit`.
  struct Entry {
    Bucket* bucket;
    const Bucket* limit;
    int64_t key;
    uint32_t stored_row;
  };
  using Entries = std::vector<Entry>;

  const Level& level_of(uint64_t hash) const {
    return levels_[scale_hash(hash, levels_[1].homes) >= cursor_];
  }
  uint64_t hash_of(int64_t key) const { return placement_hash(salt_, key); }
  Bucket* home_of(int64_t key) const { return level_of(hash_of(key)).home(hash_of(key)); }
  static uint32_t match(const Bucket& bucket, int64_t key);
  template <bool kNew>
  static bool place(Entry* entries, size_t n, Entries& spilled);
  bool place_spilled(std::span<Entries> lists);
  uint32_t erase(int64_t key);
  void refill(const Level& level, Bucket* bucket, int slot);
  void sweep(size_t buckets);

  Level levels_[2];           // The current array, and the old one while a sweep is under way.
  size_t cursor_ = SIZE_MAX;  // SIZE_MAX between sweeps.
  size_t size_ = 0;
  uint64_t salt_ = random_salt();
};

}  // namespace longtail
