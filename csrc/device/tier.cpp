#include "device/tier.h"

#include <algorithm>
#include <stdexcept>

#include "device/job.h"

namespace longtail::device {
namespace {

constexpr size_t kAhead = 24;
constexpr uint16_t kMostLaps = 3;

}  // namespace

size_t Tier::capacity() const {
  return stride_ == 0 ? 0 : std::min<size_t>(words_ / stride_, INT32_MAX);
}

void Tier::attach(uint64_t address, size_t words) {
  if (words < used() * stride_) throw std::invalid_argument("the memory cannot hold the tier");
  address_ = address;
  words_ = words;
}

size_t Tier::wanted(size_t extra) const {
  const size_t words = (size() + extra) * stride_;
  return words > words_ && words_ < limit ? words : 0;
}

void Tier::follow(const Rows& rows) {
  const size_t stride = rows.store.dim() + rows.store.state_width() + tag_words(rows);
  if (stride != stride_ || !follows(rows)) clear();
  stride_ = stride;
  revision_ = rows.revision();
}

void Tier::clear() {
  if (dirty_.next(0, used()) < used()) {
    throw std::logic_error("a table was written on the host while a device held newer rows");
  }
  slot_of_ = Region();
  slots_.clear();
  free_.clear();
  hand_ = 0;
  ++generation_;
}

void Tier::find(std::span<const uint32_t> rows, bool is_lookup, int32_t* places) {
  const size_t n = rows.size(), known = known_rows();
  const uint32_t* slot_of = slot_of_.as<uint32_t>();
  for (size_t k = 0; k < n; ++k) {
    if (k + kAhead < n && rows[k + kAhead] < known) __builtin_prefetch(slot_of + rows[k + kAhead]);
    const uint32_t stored = rows[k] < known ? slot_of[rows[k]] : 0;
    places[k] = stored ? static_cast<int32_t>(stored - 1) : kNowhere;
  }
  const uint16_t call = ++call_;
  Slot* slots = slots_.data();
  for (size_t k = 0; k < n; ++k) {
    if (k + kAhead < n && places[k + kAhead] >= 0)
      __builtin_prefetch(slots + places[k + kAhead], 1);
    if (places[k] < 0) continue;
    Slot& slot = slots[places[k]];
    slot.call = call;
    slot.laps += is_lookup & (slot.laps < kMostLaps);
  }
}

void Tier::reserve(std::span<const uint32_t> rows) {
  if (rows.empty()) return;
  slot_of_.reserve((size_t{*std::max_element(rows.begin(), rows.end())} + 1) * sizeof(uint32_t));
  const size_t slots = std::min(used() + rows.size(), capacity());
  if (slots > slots_.capacity()) slots_.reserve(std::min(2 * slots, capacity()));
  dirty_.reserve(slots);
}

uint32_t Tier::choose() {
  if (!free_.empty()) {
    const uint32_t number = free_.back();
    free_.pop_back();
    return number;
  }
  if (used() < capacity()) {
    slots_.push_back({0, kNoRow, 0, 0});
    return used() - 1;
  }
  for (size_t left = (kMostLaps + 1) * used(); left > 0; --left) {
    const size_t number = std::exchange(hand_, hand_ + 1 == used() ? 0 : hand_ + 1);
    Slot& slot = slots_[number];
    if (slot.call == call_) continue;
    if (slot.laps == 0) return number;
    --slot.laps;
  }
  return kNoRow;
}

void Tier::assign(uint32_t number, int64_t key, uint32_t row) {
  uint32_t* slot_of = slot_of_.as<uint32_t>();
  if (slots_[number].row != kNoRow) slot_of[slots_[number].row] = 0;
  slots_[number] = {key, row, call_, 0};
  slot_of[row] = number + 1;
  dirty_.reset(number);
}

void Tier::release(uint32_t row) {
  if (row >= known_rows() || slot_of_.as<uint32_t>()[row] == 0) return;
  free_.push_back(slot_of_.as<uint32_t>()[row] - 1);
  slot_of_.as<uint32_t>()[row] = 0;
  slots_[free_.back()].row = kNoRow;
  dirty_.reset(free_.back());
}

std::vector<int64_t> Tier::dirty_slots() const {
  std::vector<int64_t> numbers;
  for (size_t i = dirty_.next(0, used()); i < used(); i = dirty_.next(i + 1, used())) {
    numbers.push_back(i);
  }
  return numbers;
}

}  // namespace longtail::device
