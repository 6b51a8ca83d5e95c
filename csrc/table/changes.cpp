#include "table/changes.h"

#include <algorithm>
#include <bit>

#include "kernels/kernels.h"

namespace longtail {

size_t Bits::next(size_t from, size_t end) const {
  for (; from < end; from = (from | 63) + 1) {
    const uint64_t rest = words_.as<uint64_t>()[from / 64] >> from % 64;
    if (rest != 0) return std::min(end, from + std::countr_zero(rest));
  }
  return end;
}

size_t Bits::count() const {
  size_t total = 0;
  for (uint64_t word : std::span(words_.as<uint64_t>(), bytes() / sizeof(uint64_t))) {
    if (word != 0) total += std::popcount(word);
  }
  return total;
}

void ChangeLog::follow(uint64_t consumer) {
  Changes fresh;
  fresh.written.reserve(rows_);
  fresh.created.reserve(rows_);
  consumers_[consumer] = std::move(fresh);
}

const Changes* ChangeLog::find(uint64_t consumer) const {
  const auto found = consumers_.find(consumer);
  return found == consumers_.end() ? nullptr : &found->second;
}

size_t ChangeLog::bytes() const {
  size_t total = 0;
  for (const auto& [_, changes] : consumers_) total += rows_ / 4 + 8 * changes.removed.size();
  return total;
}

void ChangeLog::reserve(size_t rows) {
  for (auto& [_, changes] : consumers_) {
    changes.written.reserve(rows);
    changes.created.reserve(rows);
  }
  rows_ = std::max(rows_, rows);
}

void ChangeLog::wrote(std::span<const uint32_t> rows) {
  for (auto& [_, changes] : consumers_) {
    for (uint32_t row : rows) {
      if (row != kNoRow) changes.written.set(row);
    }
  }
}

void ChangeLog::created(std::span<const uint32_t> rows) {
  wrote(rows);
  for (auto& [_, changes] : consumers_) {
    for (uint32_t row : rows) changes.created.set(row);
  }
}

void ChangeLog::removed(uint32_t row, int64_t key) {
  for (auto& [_, changes] : consumers_) {
    if (!changes.created.has(row)) changes.removed.push_back(key);
    changes.written.reset(row);
  }
}

}  // namespace longtail
