#include "serving/layer.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace longtail::serving {
namespace {

constexpr size_t kAbsorbedAtOnce = 1024;

}  // namespace

size_t Shape::row_bytes() const {
  if (encoding == Encoding::kInt8) return dim + sizeof(float);
  return dim * (encoding == Encoding::kFloat16 ? sizeof(uint16_t) : sizeof(float));
}

Layer::Layer(std::span<const Shape> shapes, bool overlay)
    : shapes_(shapes.begin(), shapes.end()), tables_(shapes_.size()), overlay_(overlay) {}

size_t Layer::size(size_t table) const {
  const std::shared_lock reading(mutex);
  return tables_[table].index.size();
}

size_t Layer::bytes() const {
  const std::shared_lock reading(mutex);
  size_t total = 0;
  for (size_t i = 0; i < tables_.size(); ++i) {
    const Rows& rows = tables_[i];
    total += rows.index.bytes() + rows.used * shapes_[i].row_bytes() +
             rows.keys.size() * sizeof(int64_t);
  }
  return total;
}

// Each key's row number, a new one where it had none. All allocation comes before any change.
std::vector<uint32_t> Layer::place(size_t table, std::span<const int64_t> keys) {
  const arena::Scope scope(arena::holds(this));
  Rows& rows = tables_[table];
  std::vector<uint32_t> numbers(keys.size());
  const size_t absent = rows.index.find(keys, numbers.data());
  const size_t end = rows.used + absent - std::min(absent, rows.free.size());
  if (end >= kNoRow) throw std::length_error("a table holds fewer than 2^32 rows");
  std::vector<int64_t> new_keys;
  std::vector<uint32_t> new_numbers;
  new_keys.reserve(absent);
  new_numbers.reserve(absent);
  rows.data.reserve(end * shapes_[table].row_bytes());
  rows.index.reserve(absent);
  if (overlay_) {
    rows.keys.resize(end);
    rows.removed.resize(end);
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    if (numbers[i] != kNoRow) continue;
    if (rows.free.empty()) {
      numbers[i] = rows.used++;
    } else {
      numbers[i] = rows.free.back();
      rows.free.pop_back();
    }
    if (overlay_) rows.keys[numbers[i]] = keys[i];
    rows.digest += digest_of(keys[i], numbers[i]);
    new_keys.push_back(keys[i]);
    new_numbers.push_back(numbers[i]);
  }
  if (absent > 0 && !rows.index.insert(new_keys, new_numbers.data())) {
    rows = Rows();
    throw std::invalid_argument("a key is repeated");
  }
  return numbers;
}

void Layer::erase(size_t table, std::span<const int64_t> keys) {
  Rows& rows = tables_[table];
  std::vector<uint32_t> numbers(keys.size());
  rows.index.erase(keys, numbers.data());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (numbers[i] != kNoRow) rows.digest -= digest_of(keys[i], numbers[i]);
  }
  std::copy_if(numbers.begin(), numbers.end(), std::back_inserter(rows.free),
               [](uint32_t number) { return number != kNoRow; });
}

void Layer::put(size_t table, std::span<const int64_t> keys, const uint8_t* rows) {
  const std::unique_lock writing(mutex);
  if (!rows && !overlay_) return erase(table, keys);
  const std::vector<uint32_t> numbers = place(table, keys);
  const size_t width = shapes_[table].row_bytes();
  uint8_t* data = tables_[table].data.as<uint8_t>();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (rows) std::memcpy(data + numbers[i] * width, rows + i * width, width);
    if (overlay_) tables_[table].removed[numbers[i]] = !rows;
  }
}

void Layer::absorb(const Layer& overlay) {
  if (overlay_ || !overlay.overlay_ || overlay.shapes_ != shapes_) {
    throw std::invalid_argument("a base absorbs an overlay of the same tables");
  }
  const std::shared_lock reading(overlay.mutex);
  for (size_t table = 0; table < tables_.size(); ++table) {
    const Rows& rows = overlay.tables_[table];
    const size_t width = shapes_[table].row_bytes();
    // Runs of rows that were all set, or all removed.
    for (size_t first = 0, end = 0; first < rows.used; first = end) {
      const bool removed = rows.removed[first];
      const size_t limit = std::min(rows.used, first + kAbsorbedAtOnce);
      while (end < limit && rows.removed[end] == removed) ++end;
      put(table, {rows.keys.data() + first, end - first},
          removed ? nullptr : rows.data.as<uint8_t>() + first * width);
    }
  }
}

void Layer::point(size_t table, std::span<const uint32_t> numbers, const uint8_t** found) const {
  const Rows& rows = tables_[table];
  const size_t width = shapes_[table].row_bytes();
  const uint8_t* data = rows.data.as<uint8_t>();
  for (size_t i = 0; i < numbers.size(); ++i) {
    // Whether a key is known is hard to predict, so the common path has no branch on it.
    const bool known = numbers[i] != kNoRow;
    const uintptr_t mask = -uintptr_t{known};
    const uint8_t* row = data + (numbers[i] & mask) * width;
    __builtin_prefetch(row);
    if (overlay_ && known && rows.removed[numbers[i]]) row = nullptr;
    found[i] = std::bit_cast<const uint8_t*>((std::bit_cast<uintptr_t>(row) & mask) |
                                             (std::bit_cast<uintptr_t>(found[i]) & ~mask));
  }
}

}  // namespace longtail::serving
