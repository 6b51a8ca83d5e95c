#include "device/mirror.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace longtail::device {
namespace {

// A key may have been evicted since its row went to the device. Such a row is dropped.
void restore(const Mirror& mirror, std::span<const int64_t> keys, std::span<const uint32_t> rows,
             const float* values, const float* states) {
  Rows& target = mirror.table->rows;
  if (!mirror.tier.follows(target)) return;  // A checkpoint has been loaded over them.
  const Buffer<uint32_t> current(keys.size());
  target.find(keys, current.data());
  for (size_t i = 0; i < keys.size(); ++i) current[i] = current[i] == rows[i] ? rows[i] : kNoRow;
  target.restore(current, values, states);
}

}  // namespace

void Mirror::land(Arena arena) {
  const size_t n = outgoing.keys.size(), width = table->rows.store.state_width();
  if (n == 0) return;
  if (std::max(outgoing.values + n * table->dim, outgoing.states + n * width) > arena.size) {
    throw std::invalid_argument("the arena is too small");
  }
  restore(*this, outgoing.keys, outgoing.rows, arena.at<float>(outgoing.values),
          arena.at<float>(outgoing.states));
  outgoing = {};
}

void Mirror::write_back(std::span<const int64_t> slots, const float* values, const float* states) {
  const Buffer<int64_t> keys(slots.size());
  const Buffer<uint32_t> rows(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (static_cast<size_t>(slots[i]) >= tier.used()) throw std::invalid_argument("no such slot");
    keys[i] = tier.slot(slots[i]).key;
    rows[i] = tier.slot(slots[i]).row;
  }
  restore(*this, keys, rows, values, states);
  for (int64_t slot : slots) tier.mark_clean(slot);
}

void Mirror::hand_down(std::span<const float> buffer) {
  if (!pending.tally) return;
  const Tally& tally = *pending.tally;
  const size_t n = tally.keys.size(), dim = table->dim;
  if (pending.first + n * dim > buffer.size()) throw std::invalid_argument("sums are missing");
  const Buffer<uint32_t> identity(n);
  std::iota(identity.begin(), identity.end(), 0);
  Gradient& gradient = table->gradient;
  const bool alone = gradient.keys.empty();
  const Buffer<float> scales(alone ? 0 : n, pending.scale);
  gradient.add({tally.keys,
                tally.rows.data(),
                tally.epoch,
                tally.counts.data(),
                {nullptr, identity.data(), scales.data()},
                n,
                n,
                {buffer.data() + pending.first, dim}},
               dim);
  if (alone) gradient.scale = pending.scale;
  pending = {};
}

void Mirror::return_borrowed(std::span<const float> buffer) {
  const size_t n = has_borrowed() ? borrowed.places.size() : 0, dim = table->dim;
  const Buffer<uint32_t> rows(n, kNoRow);
  const Buffer<float> values(n * dim);
  for (size_t row = 0; row < n; ++row) {
    if (borrowed.places[row] == kNowhere) continue;
    if (borrowed.places[row] + dim > buffer.size())
      throw std::invalid_argument("vectors are missing");
    std::copy_n(buffer.data() + borrowed.places[row], dim, values.data() + row * dim);
    rows[row] = row;
  }
  table->rows.write(rows, nullptr, {values.data(), nullptr, nullptr, nullptr}, table->clock);
  borrowed = {};
}

std::vector<Table*> tables_of(const Mirrors& mirrors) {
  std::vector<Table*> tables;
  for (const auto& mirror : mirrors) tables.push_back(mirror->table.get());
  return tables;
}

}  // namespace longtail::device
