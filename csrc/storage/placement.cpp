// Which tier each record is in, and when it moves.
#include <algorithm>

#include "storage/tiers.h"

namespace longtail {
namespace {

constexpr size_t kRecencySamples = 16;
constexpr size_t kFrequencySamples = 32;
constexpr uint32_t kTicks = 1 << 24;

}  // namespace

size_t Tiers::capacity_of(size_t tier, size_t limit) const {
  return std::min<size_t>(limit / record_bytes_, (tier + 1 == specs_.size() ? kUpper : kSpan) - 1);
}

// A tier grows only while all above it are full, so it needs room only for what they cannot hold.
void Tiers::reserve_below(size_t top_capacity, size_t rows) {
  const auto capacity = [&](size_t tier) {
    return tier == 0 ? top_capacity : slots_[tier].capacity();
  };
  size_t total = log_ ? kUpper / 3 * 2 : 0;  // The log's positions count its holes too.
  for (size_t tier = 0; tier < slots_.size(); ++tier) total += capacity(tier);
  if (rows > total) {
    throw Fault{"tiers_full", 0, static_cast<int64_t>(record_bytes_), static_cast<int64_t>(rows),
                static_cast<int64_t>(total)};
  }
  for (size_t tier = 0; tier < slots_.size(); ++tier) {
    const size_t held = std::min(rows, capacity(tier));
    slots_[tier].reserve(held, capacity(tier));
    rows -= held;
  }
  if (log_) log_->reserve(rows);
}

void Tiers::drop(uint32_t row) {
  const auto [tier, position] = place_of(row);
  is_log(tier) ? log_->drop(position) : slots_[tier].drop(position);
  code_of(row) = kNoRow;
}

// Puts a record that is nowhere into this tier, whose coldest goes down if it is full.
void Tiers::add(size_t tier, char* record) {
  while (!is_log(tier) && slots_[tier].capacity() == 0) ++tier;
  if (!is_log(tier) && slots_[tier].is_full()) demote(tier, choose_victim(tier));
  const uint32_t position = is_log(tier) ? log_->add(record) : slots_[tier].add(record);
  code_of(tag_of(record).row) = encode({tier, position});
  if (is_log(tier) && log_->needs_cleaning()) clean_log();
}

// Puts a record that is nowhere into the highest tier that has room.
void Tiers::settle(char* record) {
  size_t tier = 0;
  while (!is_log(tier) && slots_[tier].is_full()) ++tier;
  add(tier, record);
}

void Tiers::demote(size_t tier, uint32_t position) {
  char* record = moving_.as<char>() + tier * record_bytes_;
  slots_[tier].read(position, 1, record);
  const uint32_t row = tag_of(record).row;
  if (row >= reserved_ || code_of(row) != encode({tier, position})) slots_[tier].fail();
  drop(row);
  add(tier + 1, record);
}

void Tiers::clean_log() {
  const size_t tier = slots_.size();
  Buffer<char> records;
  read_run({tier, static_cast<uint32_t>(log_->sparse_segment() * log_->per_segment())}, SIZE_MAX,
           records);
  for (size_t offset = 0; offset < records.size(); offset += record_bytes_) {
    const uint32_t row = tag_of(&records[offset]).row;
    if (row == kNoRow) continue;
    drop(row);
    code_of(row) = encode({tier, log_->add(&records[offset])});
  }
}

// Moves a record to the top, unless that would push out one of the same lookup.
void Tiers::promote(char* record) {
  if (slots_.empty() || slots_[0].capacity() == 0) return;
  const uint32_t victim = slots_[0].is_full() ? choose_victim(0) : kNoRow;
  if (victim != kNoRow && age(slots_[0].tag(victim)) == 0) return;
  if (const uint32_t row = tag_of(record).row; code_of(row) != kNoRow) drop(row);
  if (victim != kNoRow) demote(0, victim);
  add(0, record);
}

// The coldest of a few records of a full tier. The hand moves on, so the record that takes the
// victim's slot has a whole turn in which to be used again.
uint32_t Tiers::choose_victim(size_t tier) {
  Slots& slots = slots_[tier];
  const bool by_recency = specs_[tier].by_recency;
  uint32_t victim = 0;
  uint64_t lowest = UINT64_MAX;
  for (size_t seen = 0; seen < (by_recency ? kRecencySamples : kFrequencySamples); ++seen) {
    const uint32_t position = slots.turn_hand();
    const Tag tag = slots.tag(position);
    const uint64_t weight = by_recency ? 0 : age(tag) == 0 ? 256 : uses(tag);
    if (const uint64_t heat = weight * kTicks + (kTicks - 1 - age(tag)); heat < lowest) {
      lowest = heat;
      victim = position;
    }
    if (!by_recency && weight <= 1) break;  // As cold as a newcomer.
  }
  return victim;
}

uint32_t Tiers::age(Tag tag) const { return (tick_ - tag.tick) % kTicks; }

uint32_t Tiers::uses(Tag tag) const {
  return age(tag) < half_life_ ? tag.uses : tag.uses >> std::min(age(tag) / half_life_, 8u);
}

Tag Tiers::note_use(char* record) const {
  Tag& tag = tag_of(record);
  tag.uses = std::min(uses(tag) + 1, 255u);
  tag.tick = tick_ % kTicks;
  return tag;
}

// An idle record's uses halve each time that lookups have read the top tier's size 16 times over.
void Tiers::adjust_half_life(size_t rows) {
  looked_up_ += rows;
  if (slots_.empty() || looked_up_ == 0) return;
  const double ticks = 16.0 * slots_[0].capacity() * tick_ / looked_up_;
  half_life_ = std::clamp<double>(ticks, 16, kTicks / 16);
}

}  // namespace longtail
