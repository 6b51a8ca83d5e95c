// Reading and writing records. Which tier a record goes to is in placement.cpp.
#include "storage/tiers.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace longtail {
namespace {

constexpr size_t kAhead = 8;
constexpr size_t kRunBytes = 1 << 20;

}  // namespace

Tiers::Tiers(std::vector<TierSpec> specs, size_t record_bytes)
    : specs_(std::move(specs)), record_bytes_(record_bytes), moving_(specs_.size() * record_bytes) {
  for (const TierSpec& spec : specs_) {
    if (spec.kind != TierSpec::kMemory) owner_ = getpid();
    if (spec.kind == TierSpec::kDisk) {
      log_.emplace(spec.folder, record_bytes);
    } else {
      slots_.emplace_back(spec, record_bytes, capacity_of(slots_.size(), spec.limit));
    }
  }
}

void Tiers::check_unlocked() const {
  if (failure_) throw *failure_;
  if (owner_ != 0 && owner_ != getpid()) throw Fault{"forked"};
}

void Tiers::check() const {
  const std::lock_guard lock(mutex_);
  check_unlocked();
}

template <class Work>
auto Tiers::exclusively(const Work& work) {
  const std::lock_guard lock(mutex_);
  check_unlocked();
  try {
    return work();
  } catch (const Fault& fault) {
    throw *(failure_ = fault);
  } catch (const std::bad_alloc&) {
    throw *(failure_ = Fault{.kind = "io_failed", .value = ENOMEM, .where = specs_.back().folder});
  }
}

size_t Tiers::memory_bytes() const {
  const std::lock_guard lock(mutex_);
  size_t total = reserved_ * sizeof(uint32_t) + (log_ ? log_->memory_bytes() : 0);
  for (const Slots& slots : slots_) total += slots.is_file() ? 0 : slots.bytes();
  return total;
}

std::vector<TierStats> Tiers::stats() const {
  const std::lock_guard lock(mutex_);
  std::vector<TierStats> all;
  for (const Slots& slots : slots_) all.push_back({slots.size(), slots.bytes(), hits_[all.size()]});
  if (log_) all.push_back({log_->size(), log_->bytes(), hits_[all.size()]});
  return all;
}

void Tiers::reserve(size_t rows) {
  const std::lock_guard lock(mutex_);
  check_unlocked();
  if (rows <= reserved_) return;
  reserve_below(slots_.empty() ? 0 : slots_[0].capacity(), rows);
  places_.reserve(rows * sizeof(uint32_t));
  std::fill(&code_of(0) + reserved_, &code_of(0) + rows, kNoRow);
  reserved_ = rows;
}

void Tiers::set_top_limit(size_t bytes) {
  const size_t capacity = capacity_of(0, bytes);
  {
    const std::lock_guard lock(mutex_);
    check_unlocked();
    reserve_below(capacity, reserved_);
  }
  exclusively([&] {
    Slots& top = slots_[0];
    const size_t end = top.end();
    top.set_capacity(capacity);
    const Buffer<char> record(record_bytes_);
    for (size_t position = capacity; position < end; ++position) {
      top.read(position, 1, record.data());
      const Tag tag = tag_of(record.data());
      if (tag.row == kNoRow) continue;
      code_of(tag.row) = kNoRow;
      if (uses(tag) > 1 || age(tag) == 0) promote(record.data());
      if (code_of(tag.row) == kNoRow) settle(record.data());
    }
    top.trim();
  });
}

void Tiers::read(std::span<const uint32_t> rows, char* records, bool is_lookup) {
  exclusively([&] {
    if (is_lookup) ++tick_;
    Buffer<Log::Read> from_log;
    Buffer<uint32_t> missed;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + 2 * kAhead < rows.size() && rows[i + 2 * kAhead] != kNoRow) {
        __builtin_prefetch(&code_of(rows[i + 2 * kAhead]));
      }
      if (i + kAhead < rows.size() && rows[i + kAhead] != kNoRow) {
        const Place next = place_of(rows[i + kAhead]);
        if (!is_log(next.tier)) slots_[next.tier].prefetch(next.position);
      }
      char* record = records + i * record_bytes_;
      if (rows[i] == kNoRow) {
        tag_of(record).row = kNoRow;
        continue;
      }
      const auto [tier, position] = place_of(rows[i]);
      if (is_lookup) ++hits_[tier];
      if (is_log(tier)) {
        from_log.push_back({position, record});
      } else {
        slots_[tier].read(position, 1, record);
        if (tag_of(record).row != rows[i]) slots_[tier].fail();
      }
      if (!is_lookup || slots_.empty() || specs_.size() == 1) continue;
      if (tier == 0) {
        slots_[0].set_tag(position, note_use(record));
      } else if (pins_ == 0) {
        missed.push_back(i);
      }
    }
    if (log_) log_->read({from_log.data(), from_log.size()});
    for (uint32_t i : missed) {
      note_use(records + i * record_bytes_);
      if (place_of(rows[i]).tier != 0) promote(records + i * record_bytes_);
    }
    if (is_lookup) adjust_half_life(rows.size());
  });
}

void Tiers::write(char* records, size_t n, bool hot) {
  exclusively([&] {
    for (char* record = records; record < records + n * record_bytes_; record += record_bytes_) {
      const uint32_t row = tag_of(record).row;
      if (row == kNoRow) continue;
      if (code_of(row) == kNoRow) {
        if (hot) note_use(record), promote(record);
      } else if (const auto [tier, position] = place_of(row); is_log(tier)) {
        drop(row);
      } else {
        slots_[tier].write(position, 1, record);
      }
      if (code_of(row) == kNoRow) settle(record);
    }
  });
}

void Tiers::remove(uint32_t row) {
  exclusively([&] { drop(row); });
}

bool Tiers::has(uint32_t row) const {
  const std::lock_guard lock(mutex_);
  return code_of(row) != kNoRow;
}

bool Tiers::has_rows_on_disk() const {
  const std::lock_guard lock(mutex_);
  return log_ && log_->size() > 0;
}

void Tiers::start_reading(std::span<const uint32_t> rows) {
  const std::lock_guard lock(mutex_);
  check_unlocked();
  if (!log_) return;
  Buffer<uint32_t> positions;
  for (uint32_t row : rows) {
    if (row == kNoRow || code_of(row) == kNoRow) continue;
    if (const auto [tier, position] = place_of(row); is_log(tier)) positions.push_back(position);
  }
  log_->start_reading(positions, !slots_.empty());
}

// Reads at most `most` records that follow each other, and marks the holes. Returns how many
// positions it passed, which is 0 at the tier's end, and leaves `records` empty if all are holes.
size_t Tiers::read_run(Place first, size_t most, Buffer<char>& records) const {
  const auto [tier, start] = first;
  const size_t end = is_log(tier) ? log_->end() : slots_[tier].end();
  records.resize(0);
  if (start >= end) return 0;
  const size_t run = is_log(tier) ? log_->per_segment() : kRunBytes / record_bytes_ + 1;
  const size_t n = std::min({most, run - start % run, end - start});
  if (is_log(tier) && !log_->holds_any(start / run)) return run - start % run;
  records.resize(n * record_bytes_);
  is_log(tier) ? log_->read_run(start, n, records.data())
               : slots_[tier].read(start, n, records.data());
  for (uint32_t i = 0; i < n; ++i) {
    uint32_t& row = tag_of(&records[i * record_bytes_]).row;
    const bool live = row < reserved_ && code_of(row) == encode({tier, start + i});
    if (!live && row != kNoRow && !is_log(tier)) slots_[tier].fail();
    if (!live) row = kNoRow;
  }
  return n;
}

void Tiers::sweep(bool edit, const std::function<void(char*, size_t)>& body) {
  exclusively([&] {
    Buffer<char> records;
    for (Place at = {0, 0}; at.tier < specs_.size();) {
      const size_t n = read_run(at, SIZE_MAX, records);
      if (!records.empty()) {
        body(records.data(), n);
        if (edit && is_log(at.tier)) log_->write_segment(at.position / n, records.data());
        if (edit && !is_log(at.tier)) slots_[at.tier].write(at.position, n, records.data());
      }
      at = n > 0 ? Place{at.tier, static_cast<uint32_t>(at.position + n)} : Place{at.tier + 1, 0};
    }
  });
}

size_t Tiers::list(size_t& cursor, std::span<uint32_t> rows) {
  return exclusively([&] {
    Buffer<char> records;
    size_t filled = 0;
    while (filled < rows.size() && cursor >> 32 < specs_.size()) {
      const Place at = {cursor >> 32, static_cast<uint32_t>(cursor)};
      const size_t n = read_run(at, rows.size() - filled, records);
      for (size_t offset = 0; offset < records.size(); offset += record_bytes_) {
        if (const uint32_t row = tag_of(&records[offset]).row; row != kNoRow) rows[filled++] = row;
      }
      cursor = n > 0 ? cursor + n : (at.tier + 1) << 32;
    }
    return filled;
  });
}

void Tiers::pin(bool pinned) {
  exclusively([&] {
    pins_ = pinned ? pins_ + 1 : pins_ - (pins_ > 0);
    for (const Slots& slots : slots_) slots.check_writes();
  });
}

}  // namespace longtail
