// Gives each of one table's distinct keys a place on the device, for one call.
#pragma once

#include "device/mirror.h"

namespace longtail::device {

// A row that the tier lacks travels in the arena. There it changes places with a slot if one can be
// had, and otherwise is used where it is, so a batch may be larger than the tier.
//
// The table must be locked, and must have no outgoing rows.
class Staging {
 public:
  // With kReadInitial, a key with no row reads as new. With kNone, no row is needed.
  enum Use { kRead, kReadInitial, kUpdate, kNone };

  Staging(Mirror& mirror, Use use) : mirror_(&mirror), use_(use) {}

  // Finds which keys the tier has. This changes nothing that can be seen.
  void survey(std::span<const uint32_t> rows);
  bool is_stale() const;
  size_t staged() const { return missed_.size(); }  // Rows of the table that go in the arena.
  size_t wanted() const;                            // As Tier::wanted.

  void lay_out_places(Layout& layout, Job& job) const;
  void lay_out_rows(Layout& layout, Job& job) const;

  // Writes the places and the rows. For kUpdate, `rows` may have gained new ones since the survey.
  // If it throws, no row has moved.
  void fill(std::span<const int64_t> keys, std::span<const uint32_t> rows, Arena arena, Job& job);

 private:
  void note_created(std::span<const uint32_t> rows);
  void write_absent(std::span<const int64_t> keys, float* values);
  void move_in(std::span<const int64_t> keys, std::span<const uint32_t> rows, Arena arena,
               Job& job);

  Mirror* mirror_;
  Use use_;
  uint64_t generation_ = 0;
  uint64_t borrowed_ = 0;  // The revision of the BorrowedRows that the places are in, if they are.
  Buffer<int32_t> places_;
  Buffer<uint32_t> missed_, absent_;  // Positions of keys whose row is on the host, and nowhere.
};

}  // namespace longtail::device
