// Which of a step's keys that have no row get one.
#pragma once

#include "table/table.h"
#include "table/waiting.h"

namespace longtail {

// Construction decides and allocates, but changes nothing that can be seen. commit() then writes.
//
// Data that has come before adds to no count. But eviction forgets an id's count with its row, and
// such an id must be able to return. So a table that evicts counts each later pass apart, and
// admits an id that reaches the filter's count within one.
class Admission {
 public:
  Admission(Table& table, int64_t repeats);

  // Once the clock has advanced: creates the rows, fills in the gradient's row numbers, and counts
  // the keys that must wait.
  void commit();

 private:
  void read_counts();
  void add_counts();
  void raise_bloom() const;
  void match_proposals();
  void count_exactly() const;
  void create_rows() const;

  Table& table_;
  const int64_t pass_;  // 0 for data that is new.
  const bool counts_;   // Whether this step counts the keys that have no row.
  Absent absent_;
  // For each absent key:
  Buffer<Waiting> totals_;      // Its counts, this step included.
  Buffer<uint32_t> counters_;   // Its row in `pending`, or kNoRow.
  Buffer<uint32_t> proposals_;  // Its proposal, or kNoRow. Empty if there are none.
  // Positions among the absent keys:
  Buffer<uint32_t> admitted_, waiting_;
};

}  // namespace longtail
