#include "storage/log.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/fault.h"
#include "keys/xxh64.h"

namespace longtail {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kSegmentBytes = 256 << 10;
constexpr size_t kFewestPerSegment = 8;
constexpr size_t kSpareSegments = 3;
constexpr size_t kLongestRead = 1 << 20;
constexpr size_t kSegmentsCompared = 64;

}  // namespace

Log::Log(const std::string& folder, size_t record_bytes)
    : file_(folder),
      record_bytes_(record_bytes),
      per_segment_(std::max(kSegmentBytes / entry_bytes(), kFewestPerSegment)),
      segment_bytes_((per_segment_ * entry_bytes() + kPage - 1) / kPage * kPage) {}

void Log::reserve(size_t records) {
  if (records == 0) return;
  size_t wanted = (records + records / 3) / per_segment_ + kSpareSegments;
  if (wanted <= segments_.size()) return;
  if (open_.bytes() == 0) open_ = Region(segment_bytes_);
  const size_t ample = wanted + wanted / 64;
  try {
    file_.allocate(ample * segment_bytes_);
    wanted = ample;
  } catch (const Fault&) {
    file_.allocate(wanted * segment_bytes_);
  }
  free_.reserve(wanted);
  segments_.resize(wanted);
}

size_t Log::offset_of(size_t position) const {
  return position / per_segment_ * segment_bytes_ + position % per_segment_ * entry_bytes();
}

uint64_t Log::checksum(size_t position, const char* record) const {
  const uint64_t generation = segments_[position / per_segment_].generation;
  return xxh64(reinterpret_cast<const uint8_t*>(record), record_bytes_) ^
         (generation << 32 | position);
}

bool Log::is_intact(size_t position, const char* entry) const {
  uint64_t stored;
  std::memcpy(&stored, entry + record_bytes_, sizeof stored);
  return stored == checksum(position, entry);
}

void Log::unpack(size_t position, const char* entry, char* out) const {
  if (!is_intact(position, entry)) file_.fail("io_failed", EBADMSG);
  std::memcpy(out, entry, record_bytes_);
}

void Log::flush(size_t segment, char* entries) {
  ++segments_[segment].generation;
  for (size_t i = 0; i < per_segment_; ++i) {
    char* entry = entries + i * entry_bytes();
    const uint64_t sum = checksum(segment * per_segment_ + i, entry);
    std::memcpy(entry + record_bytes_, &sum, sizeof sum);
  }
  file_.write(segment * segment_bytes_, entries, segment_bytes_);
}

void Log::open_next() {
  if (open_segment_ != SIZE_MAX) {
    holds_any(open_segment_) ? flush(open_segment_, open_.as<char>())
                             : free_.push_back(open_segment_);
  }
  if (free_.empty()) free_.push_back(touched_++);
  open_segment_ = free_.back();
  free_.pop_back();
  filled_ = 0;
}

uint32_t Log::add(const char* record) {
  if (open_segment_ == SIZE_MAX || filled_ == per_segment_) open_next();
  std::memcpy(open_.as<char>() + filled_ * entry_bytes(), record, record_bytes_);
  ++segments_[open_segment_].live;
  ++size_;
  return open_segment_ * per_segment_ + filled_++;
}

void Log::drop(uint32_t position) {
  --size_;
  prefetched_.forget(offset_of(position));
  const size_t segment = position / per_segment_;
  if (--segments_[segment].live == 0 && segment != open_segment_) free_.push_back(segment);
}

bool Log::is_sparse(size_t segment) const {
  return segment != open_segment_ && 5 * segments_[segment].live <= 4 * per_segment_;
}

size_t Log::sparsest_of_next(size_t other_than) {
  size_t best = open_segment_, fewest = SIZE_MAX;
  for (size_t seen = 0; seen < kSegmentsCompared; ++seen) {
    hand_ = (hand_ + 1) % segments_.size();
    if (hand_ == open_segment_ || hand_ == other_than || segments_[hand_].live >= fewest) continue;
    fewest = segments_[best = hand_].live;
  }
  return best;
}

// Segments are three quarters full at most on average, so the search ends, and what it finds fits
// in the segment that has just been opened.
size_t Log::sparse_segment() {
  size_t chosen = next_to_clean_;
  while (!is_sparse(chosen)) chosen = sparsest_of_next(open_segment_);
  next_to_clean_ = sparsest_of_next(chosen);
  file_.start_reading(next_to_clean_ * segment_bytes_, segment_bytes_);
  return chosen;
}

void Log::start_reading(std::span<const uint32_t> positions, bool once) {
  std::vector<size_t> offsets;
  for (uint32_t position : positions) {
    if (!is_open(position)) offsets.push_back(offset_of(position));
  }
  if (offsets.empty()) return;
  if (offsets.size() == 1) return file_.start_reading(offsets[0], entry_bytes());
  std::sort(offsets.begin(), offsets.end());
  prefetched_.ask(file_.descriptor(), std::move(offsets), entry_bytes(), once);
}

// A copy from before its segment was last written fails the checksum, as a failed read does.
bool Log::read_without_disk(Read read) const {
  if (is_open(read.position)) {
    read_run(read.position, 1, read.out);
    return true;
  }
  const char* entry = prefetched_.find(offset_of(read.position));
  if (!entry || !is_intact(read.position, entry)) return false;
  std::memcpy(read.out, entry, record_bytes_);
  return true;
}

// Neighbours are read together. What the page cache lacks is asked for all at once, and only then
// awaited.
void Log::read(std::span<Read> reads) const {
  size_t left = 0;
  for (const Read read : reads) {
    if (!read_without_disk(read)) reads[left++] = read;
  }
  reads = reads.first(left);
  std::sort(reads.begin(), reads.end(), [](Read a, Read b) { return a.position < b.position; });
  Buffer<char> buffer;
  const auto read_group = [&](std::span<Read> group, bool wait) {
    const size_t start = offset_of(group.front().position);
    buffer.resize(offset_of(group.back().position) + entry_bytes() - start);
    if (wait) {
      file_.read(start, buffer.data(), buffer.size());
    } else if (!file_.read_if_cached(start, buffer.data(), buffer.size())) {
      file_.start_reading(start, buffer.size());
      return false;
    }
    for (const auto [position, out] : group) {
      unpack(position, &buffer[offset_of(position) - start], out);
    }
    return true;
  };
  std::vector<std::span<Read>> awaited;
  for (size_t first = 0, next = 1; first < reads.size(); first = next++) {
    const size_t start = offset_of(reads[first].position);
    for (size_t last = start; next < reads.size(); ++next) {
      const size_t offset = offset_of(reads[next].position);
      if (offset - last > entry_bytes() + kPage || offset - start > kLongestRead) break;
      last = offset;
    }
    const auto group = reads.subspan(first, next - first);
    if (!read_group(group, false)) awaited.push_back(group);
  }
  for (const auto group : awaited) read_group(group, true);
}

void Log::read_run(size_t first, size_t n, char* out) const {
  if (is_open(first)) {
    const char* entries = open_.as<char>() + first % per_segment_ * entry_bytes();
    for (size_t i = 0; i < n; ++i) {
      std::memcpy(out + i * record_bytes_, entries + i * entry_bytes(), record_bytes_);
    }
    return;
  }
  const Buffer<char> entries(n * entry_bytes());
  file_.read(offset_of(first), entries.data(), entries.size());
  for (size_t i = 0; i < n; ++i) {
    unpack(first + i, &entries[i * entry_bytes()], out + i * record_bytes_);
  }
}

void Log::write_segment(size_t segment, const char* records) {
  const Buffer<char> copy(segment == open_segment_ ? 0 : segment_bytes_, 0);
  char* entries = copy.empty() ? open_.as<char>() : copy.data();
  for (size_t i = 0; i < per_segment_; ++i) {
    std::memcpy(entries + i * entry_bytes(), records + i * record_bytes_, record_bytes_);
  }
  if (segment != open_segment_) flush(segment, entries);
}

}  // namespace longtail
