// A stack of storage tiers, which holds one record for each row number.
#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/fault.h"
#include "storage/log.h"
#include "storage/slots.h"

namespace longtail {

struct TierStats {
  size_t rows;
  size_t bytes;
  size_t hits;  // Rows that lookups found here.
};

// A record is in exactly one tier. Callers work on copies, so a batch need not fit in any tier.
//
// Any thread may call; calls take turns. If a file fails, records may have been lost, so that call
// and every later one throw the same Fault. Running out of room, in reserve(), harms nothing.
class Tiers {
 public:
  static constexpr size_t kMostTiers = 4;

  Tiers(std::vector<TierSpec> specs, size_t record_bytes);

  size_t record_bytes() const { return record_bytes_; }
  size_t memory_bytes() const;
  std::vector<TierStats> stats() const;
  void check() const;  // Throws if a file has failed, or is another process's.

  void reserve(size_t rows);  // Does all the allocation for row numbers below this.
  void set_top_limit(size_t bytes);

  // Copies out each row's record, skipping kNoRow. A lookup counts, and moves its rows to the top.
  void read(std::span<const uint32_t> rows, char* records, bool is_lookup);
  // Stores records by their tags, skipping kNoRow. A hot one that is new may push another down.
  void write(char* records, size_t n, bool hot);
  void remove(uint32_t row);
  bool has(uint32_t row) const;
  bool has_rows_on_disk() const;
  void start_reading(std::span<const uint32_t> rows);

  // Both go in the order of the files, since that of the row numbers would seek for each record.
  // Gives runs of records, in which a hole's tag has kNoRow. With `edit` they are written back.
  void sweep(bool edit, const std::function<void(char* records, size_t n)>& body);
  // Fills `rows` from `cursor` on, and returns how many it found. A cursor starts at 0, and holds
  // for as long as nothing is written and the records are pinned.
  size_t list(size_t& cursor, std::span<uint32_t> rows);
  // Keeps lookups from moving records; calls nest. A mapped page that could not be written back
  // comes back as it was, with no error, so this also asks the system about that.
  void pin(bool pinned);

 private:
  // A place takes four bytes: codes below kUpper are the last tier's, and each other has a kSpan.
  static constexpr uint32_t kUpper = 1u << 31, kSpan = 1u << 29;
  struct Place {
    size_t tier;
    uint32_t position;
  };

  template <class Work>
  auto exclusively(const Work& work);
  void check_unlocked() const;
  bool is_log(size_t tier) const { return tier == slots_.size(); }
  size_t capacity_of(size_t tier, size_t limit) const;
  void reserve_below(size_t top_capacity, size_t rows);

  uint32_t& code_of(uint32_t row) const { return places_.as<uint32_t>()[row]; }
  uint32_t encode(Place place) const {
    return place.position + (place.tier + 1 == specs_.size() ? 0 : kUpper + place.tier * kSpan);
  }
  Place place_of(uint32_t row) const {
    const uint32_t code = code_of(row);
    return code < kUpper ? Place{specs_.size() - 1, code}
                         : Place{(code - kUpper) / kSpan, code % kSpan};
  }
  size_t read_run(Place first, size_t most, Buffer<char>& records) const;

  void drop(uint32_t row);
  void add(size_t tier, char* record);
  void settle(char* record);
  void demote(size_t tier, uint32_t position);
  void clean_log();
  void promote(char* record);
  uint32_t choose_victim(size_t tier);
  uint32_t age(Tag tag) const;
  uint32_t uses(Tag tag) const;
  Tag note_use(char* record) const;
  void adjust_half_life(size_t rows);

  std::vector<TierSpec> specs_;
  size_t record_bytes_;
  std::deque<Slots> slots_;
  std::optional<Log> log_;  // Always the last tier.
  Region places_;
  size_t reserved_ = 0;
  Region moving_;  // One record for each tier.

  uint64_t tick_ = 0;
  uint32_t half_life_ = 16;
  size_t looked_up_ = 0;
  size_t hits_[kMostTiers] = {};
  size_t pins_ = 0;

  pid_t owner_ = 0;  // 0 if there is no file.
  std::optional<Fault> failure_;
  mutable std::mutex mutex_;
};

}  // namespace longtail
