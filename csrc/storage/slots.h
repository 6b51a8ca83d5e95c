// A tier of records in an array, in memory or in a mapped file.
#pragma once

#include "storage/mapping.h"
#include "storage/record.h"

namespace longtail {

// Free slots are chained through their own bytes, so the limit covers all that the tier takes.
class Slots {
 public:
  Slots(const TierSpec& spec, size_t record_bytes, size_t capacity)
      : record_bytes_(record_bytes), capacity_(capacity), mapping_(spec.folder, spec.numa_node) {}

  size_t size() const { return size_; }
  size_t end() const { return end_; }  // Positions are below this.
  size_t capacity() const { return capacity_; }
  bool is_full() const { return size_ >= capacity_; }
  bool is_file() const { return mapping_.is_file(); }
  size_t bytes() const { return end_ * record_bytes_; }

  void reserve(size_t records, size_t capacity);  // Does all the allocation for that many in all.
  uint32_t add(const char* record);
  void drop(uint32_t position);

  void read(size_t first, size_t n, char* out) const {
    mapping_.read(first * record_bytes_, out, n * record_bytes_);
  }
  void write(size_t first, size_t n, const char* records) {
    mapping_.write(first * record_bytes_, records, n * record_bytes_);
  }
  Tag tag(size_t position) const;
  void set_tag(size_t position, Tag tag) { mapping_.write(position * record_bytes_, &tag, 8); }
  void prefetch(size_t position) const;
  void check_writes() const { mapping_.check_writes(); }
  [[noreturn]] void fail() const { mapping_.fail(); }

  // The next position in a circle, where a search for a victim goes on.
  uint32_t turn_hand() {
    constexpr size_t kAhead = 24;
    if (hand_ + kAhead < end_) mapping_.prefetch((hand_ + kAhead) * record_bytes_);
    return hand_ = hand_ + 1 < end_ ? hand_ + 1 : 0;
  }

  // Records at or past the new capacity are no longer counted, but can be read until trim().
  void set_capacity(size_t capacity);
  void trim();

 private:
  size_t record_bytes_;
  size_t capacity_;
  size_t size_ = 0;
  size_t end_ = 0;
  uint32_t first_free_ = kNoRow;
  uint32_t hand_ = 0;
  Mapping mapping_;
};

}  // namespace longtail
