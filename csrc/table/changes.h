// What has changed since each consumer, such as a checkpoint directory, last took a copy.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "base/region.h"

namespace longtail {

// A set of small numbers.
class Bits {
 public:
  void reserve(size_t end) { words_.reserve((end + 63) / 64 * sizeof(uint64_t)); }
  void set(size_t i) { words_.as<uint64_t>()[i / 64] |= uint64_t{1} << i % 64; }
  void reset(size_t i) { words_.as<uint64_t>()[i / 64] &= ~(uint64_t{1} << i % 64); }
  bool has(size_t i) const { return words_.as<uint64_t>()[i / 64] >> i % 64 & 1; }
  size_t next(size_t from, size_t end) const;  // The first member in [from, end), or else `end`.
  size_t count() const;
  size_t bytes() const { return words_.bytes(); }

 private:
  Region words_;
};

// One consumer's record. It stays smaller than the table however long it goes unread: a key counts
// as removed only if the consumer has it.
struct Changes {
  Bits written;                  // Row numbers.
  Bits created;                  // Those of them that the consumer has never seen.
  std::vector<int64_t> removed;  // A key may have been removed and then written again.
};

// A consumer with no record here needs everything.
class ChangeLog {
 public:
  void follow(uint64_t consumer);  // Starts its record anew.
  void forget(uint64_t consumer) { consumers_.erase(consumer); }
  void forget_all() { consumers_.clear(); }
  const Changes* find(uint64_t consumer) const;
  size_t bytes() const;

  void reserve(size_t rows);
  void wrote(std::span<const uint32_t> rows);  // Skips kNoRow.
  void created(std::span<const uint32_t> rows);
  void removed(uint32_t row, int64_t key);

 private:
  std::map<uint64_t, Changes> consumers_;
  size_t rows_ = 0;
};

}  // namespace longtail
