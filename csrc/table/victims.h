// Which rows are next in line for eviction, found without scanning the table at every step.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "table/row_store.h"

namespace longtail {

// Gives rows in the exact order of (rank, key), where a row's rank is one field of its Usage.
//
// One scan lines up the lowest fraction of the rows, up to a cutoff. A rank only ever rises, so the
// line stays complete if new rows below the cutoff join it, and each row is checked at the front.
class VictimQueue {
 public:
  explicit VictimQueue(int64_t Usage::* rank) : rank_(rank) {}

  // The lowest live row, if its rank is below `limit`; else kNoRow. The caller must release it.
  // `wanted` says how many more it expects to take.
  uint32_t pop(const RowStore& store, int64_t limit, size_t wanted);

  void offer(const RowStore& store, std::span<const uint32_t> new_rows);
  void reset() { *this = VictimQueue(rank_); }  // After a rank has fallen.
  size_t bytes() const { return (line_.capacity() + latecomers_.capacity()) * sizeof(Entry); }

 private:
  struct Entry {
    int64_t rank;
    int64_t key;
    uint32_t row;

    __int128_t order() const { return (static_cast<__int128_t>(rank) << 64) + key; }
    bool operator>(const Entry& other) const { return order() > other.order(); }
  };

  Entry entry_of(const RowStore& store, uint32_t row) const {
    const auto [key, usage] = store.head(row);
    return {usage.*rank_, key, row};
  }
  void join(const Entry& entry);
  void scan(const RowStore& store, size_t wanted);

  int64_t Usage::* rank_;
  Entry cutoff_ = {-1, 0, 0};      // Ranks are never negative, so nothing is below this.
  std::vector<Entry> line_;        // Sorted, with the lowest last.
  std::vector<Entry> latecomers_;  // A heap.
};

}  // namespace longtail
