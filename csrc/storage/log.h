// A tier of records on disk, written only in whole segments.
#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "storage/prefetch_buffer.h"
#include "storage/record.h"
#include "storage/spill_file.h"

namespace longtail {

// Writing a small record in place would make the disk read and write a whole page. So records are
// appended to a segment in memory, which is written when full, and a rewritten record leaves a
// hole. A quarter of the file is kept for holes; the owner reuses them by moving what is left in a
// sparse segment.
//
// Each record has a checksum, since the system tells nobody when it fails to write its cache back.
class Log {
 public:
  struct Read {
    uint32_t position;
    char* out;
  };

  Log(const std::string& folder, size_t record_bytes);

  size_t size() const { return size_; }
  size_t end() const { return touched_ * per_segment_; }  // Positions are below this.
  size_t per_segment() const { return per_segment_; }
  size_t bytes() const { return file_.bytes(); }
  size_t memory_bytes() const { return open_.bytes() + segments_.size() * sizeof(Segment); }

  void reserve(size_t records);  // Takes the disk space for that many in all.
  uint32_t add(const char* record);
  void drop(uint32_t position);

  // After an add() that makes this true, move the records of sparse_segment() before any other.
  bool needs_cleaning() const { return free_.empty() && touched_ == segments_.size(); }
  size_t sparse_segment();

  void read(std::span<Read> reads) const;  // Keeps many in flight, and spoils `reads`.
  // For a read() that is soon to come. Records that will be read from here again and again belong
  // in the page cache. Those that are read `once` are cheaper to fetch around it.
  void start_reading(std::span<const uint32_t> positions, bool once);

  // A run lies within one segment. Its holes hold stale records.
  bool holds_any(size_t segment) const { return segments_[segment].live > 0; }
  void read_run(size_t first, size_t n, char* out) const;
  void write_segment(size_t segment, const char* records);  // In place.

 private:
  struct Segment {
    uint32_t live = 0;
    uint32_t generation = 0;  // Goes into the checksums, so that a lost write shows.
  };

  size_t entry_bytes() const { return record_bytes_ + sizeof(uint64_t); }
  size_t offset_of(size_t position) const;
  bool is_open(size_t position) const { return position / per_segment_ == open_segment_; }
  uint64_t checksum(size_t position, const char* record) const;
  bool is_intact(size_t position, const char* entry) const;
  bool read_without_disk(Read read) const;
  void unpack(size_t position, const char* entry, char* out) const;
  void flush(size_t segment, char* entries);
  void open_next();
  bool is_sparse(size_t segment) const;
  size_t sparsest_of_next(size_t other_than);

  SpillFile file_;
  PrefetchBuffer prefetched_;
  size_t record_bytes_;
  size_t per_segment_;
  size_t segment_bytes_;
  std::vector<Segment> segments_;
  std::vector<uint32_t> free_;  // Segments that were used, and are empty again.
  size_t touched_ = 0;          // Segments from here on have never been used.
  Region open_;
  size_t open_segment_ = SIZE_MAX;
  size_t filled_ = 0;
  size_t size_ = 0;
  size_t hand_ = 0;
  size_t next_to_clean_ = 0;  // A guess, which is on its way into the page cache.
};

}  // namespace longtail
