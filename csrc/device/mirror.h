// The host's record of all that a device holds of one table: its hot rows and its pending gradient.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/fault.h"
#include "device/job.h"
#include "device/tier.h"
#include "table/table.h"

namespace longtail::device {

// Distinct keys and how often each occurred. The rows hold as long as the table's epoch is `epoch`.
struct Tally {
  Buffer<int64_t> keys;
  Buffer<int64_t> counts;
  Buffer<uint32_t> rows;
  uint64_t epoch = 0;
};

// A gradient whose sums are on the device, one vector for each key.
struct Pending {
  std::shared_ptr<const Tally> tally;  // Null until a backward pass comes.
  uint64_t address = 0;                // Of the sums,
  size_t first = 0;                    // and their offset in the buffer of all tables.
  float scale = 1;                     // From clipping.

  size_t size() const { return tally ? tally->keys.size() : 0; }
};

// Rows that the last call's kernels leave in its arena, and that the host has yet to take back.
struct Outgoing {
  Buffer<int64_t> keys;
  Buffer<uint32_t> rows;  // kNoRow for one that the host has already.
  int64_t values = 0, states = 0;
};

// A working copy's vectors, which came to the device from others. The host has only their keys.
struct BorrowedRows {
  uint64_t address = 0;    // Of their buffer.
  uint64_t revision = 0;   // It holds as long as the rows have this one.
  Buffer<int32_t> places;  // For each row number, where its vector begins in the buffer.
};

// Python lets one thread at a time use mirrors. The methods here need the table's write lock too.
struct Mirror {
  Mirror(std::shared_ptr<Table> owner, size_t limit_words)
      : table(std::move(owner)), tier(limit_words) {}

  void land(Arena arena);  // Takes the outgoing rows back.
  // Takes back these dirty slots, whose floats the caller has fetched.
  void write_back(std::span<const int64_t> slots, const float* values, const float* states);
  // Moves the pending gradient to the host's table, given a copy of its buffer.
  void hand_down(std::span<const float> buffer);
  // Whether its sums are likely to be used on a device, and so not worth fetching ahead.
  bool keeps_sums() const { return tier.limit || borrowed.revision; }
  bool has_borrowed() const { return borrowed.revision == table->rows.revision(); }
  void return_borrowed(std::span<const float> buffer);  // Gives the host the vectors, likewise.

  const std::shared_ptr<Table> table;
  Tier tier;
  Pending pending;
  Outgoing outgoing;
  BorrowedRows borrowed;
  uint64_t hits = 0, misses = 0;  // Of the distinct keys with a row, in lookups.
};

using Mirrors = std::vector<std::shared_ptr<Mirror>>;
std::vector<Table*> tables_of(const Mirrors& mirrors);

// Makes a fault of the storage tiers name the call's table that it came from.
template <class Work>
void blaming(size_t item, const Work& work) {
  try {
    work();
  } catch (Fault& fault) {
    fault.item = item;
    throw;
  }
}

}  // namespace longtail::device
