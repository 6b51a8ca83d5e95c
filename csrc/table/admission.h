// Which of a step's keys that have no row get one.
#pragma once

#include "table/table.h"

namespace longtail {

// Construction decides and allocates, but changes nothing that can be seen. commit() then writes.
class Admission {
 public:
  explicit Admission(Table& table);

  // Once the clock has advanced: creates the rows, fills in the gradient's row numbers, and counts
  // the keys that must wait.
  void commit();

 private:
  void read_counts();
  void match_proposals();
  void count_exactly() const;
  void create_rows() const;

  Table& table_;
  Absent absent_;
  // For each absent key:
  Buffer<int64_t> totals_;      // Its count, this step included.
  Buffer<uint32_t> counters_;   // Its row in `pending`, or kNoRow.
  Buffer<uint32_t> proposals_;  // Its proposal, or kNoRow. Empty if there are none.
  // Positions among the absent keys:
  Buffer<uint32_t> admitted_, waiting_;
};

}  // namespace longtail
