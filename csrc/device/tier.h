// Which of a table's rows are on the device, and in which slots. The floats are not here.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "table/rows.h"

namespace longtail::device {

// A write-back cache by row number. Every row keeps its place on the host, where the vector and
// state of a dirty one are stale. Rows leave by CLOCK, and each lookup buys a row another lap.
class Tier {
 public:
  struct Slot {
    int64_t key;
    uint32_t row;   // kNoRow in a free slot.
    uint16_t call;  // The last that needed it.
    uint16_t laps;
  };

  explicit Tier(size_t limit_words) : limit(limit_words) {}

  size_t stride() const { return stride_; }
  size_t capacity() const;
  size_t used() const { return slots_.size(); }  // Slot numbers are below this.
  size_t size() const { return slots_.size() - free_.size(); }
  uint64_t address() const { return address_; }
  uint64_t generation() const { return generation_; }  // Changes when it is emptied.
  const Slot& slot(uint32_t number) const { return slots_[number]; }

  // Takes device memory that starts with a copy of the slots in use.
  void attach(uint64_t address, size_t words);
  // The words that would hold `extra` more rows, if it has fewer and may grow. Else 0.
  size_t wanted(size_t extra) const;

  // Empties it if the host's rows were written, or their state changed shape, since the last call.
  void follow(const Rows& rows);
  bool follows(const Rows& rows) const { return rows.revision() == revision_; }
  void clear();  // Nothing may be dirty.

  // Starts a call. Writes each row's slot, or kNowhere, and keeps those rows until the next call.
  void find(std::span<const uint32_t> rows, bool is_lookup, int32_t* places);
  // A slot that this call has no need of, or kNoRow.
  uint32_t choose();
  void assign(uint32_t number, int64_t key, uint32_t row);  // Room must be reserved.
  void reserve(std::span<const uint32_t> rows);
  void release(uint32_t row);  // Its key has been evicted, and the number given to another.

  bool is_dirty(uint32_t number) const { return dirty_.has(number); }
  void mark_dirty(uint32_t number) { dirty_.set(number); }
  void mark_clean(uint32_t number) { dirty_.reset(number); }
  std::vector<int64_t> dirty_slots() const;

  const size_t limit;  // In words. 0 for a table that stays on the host.

 private:
  size_t known_rows() const { return slot_of_.bytes() / sizeof(uint32_t); }

  size_t stride_ = 0;
  uint64_t address_ = 0;
  size_t words_ = 0;
  uint64_t revision_ = 0;
  uint64_t generation_ = 0;
  Region slot_of_;  // For each row number: its slot + 1, or 0.
  std::vector<Slot> slots_;
  std::vector<uint32_t> free_;
  Bits dirty_;
  size_t hand_ = 0;
  uint16_t call_ = 0;
};

// Only 16-bit rows carry their key.
inline size_t tag_words(const Rows& rows) { return rows.store.dtype() == Dtype::kFloat32 ? 0 : 2; }

}  // namespace longtail::device
