#include "storage/slots.h"

#include <algorithm>
#include <utility>

#include "base/fault.h"

namespace longtail {
namespace {

struct FreeSlot {
  uint32_t row;  // kNoRow, where a Tag has its row.
  uint32_t next;
};

}  // namespace

void Slots::reserve(size_t records, size_t capacity) {
  const size_t mapped = mapping_.bytes() / record_bytes_;
  if (records <= mapped) return;
  // Untouched memory costs nothing, but a file's space is taken at once.
  const size_t ample = std::clamp(mapped + (is_file() ? mapped / 8 : mapped), records, capacity);
  try {
    mapping_.resize(ample * record_bytes_);
  } catch (const Fault&) {
    mapping_.resize(records * record_bytes_);
  }
}

uint32_t Slots::add(const char* record) {
  uint32_t position = first_free_;
  if (position == kNoRow) {
    position = end_++;
  } else {
    FreeSlot slot;
    mapping_.read(position * record_bytes_, &slot, sizeof slot);
    if (slot.row != kNoRow || (slot.next >= end_ && slot.next != kNoRow)) mapping_.fail();
    first_free_ = slot.next;
  }
  write(position, 1, record);
  ++size_;
  return position;
}

void Slots::drop(uint32_t position) {
  const FreeSlot slot = {kNoRow, std::exchange(first_free_, position)};
  mapping_.write(position * record_bytes_, &slot, sizeof slot);
  --size_;
}

Tag Slots::tag(size_t position) const {
  Tag tag;
  mapping_.read(position * record_bytes_, &tag, sizeof tag);
  return tag;
}

void Slots::prefetch(size_t position) const {
  constexpr size_t kLine = 64, kMost = 8 * kLine;
  for (size_t at = 0; at < std::min(record_bytes_, kMost); at += kLine) {
    mapping_.prefetch(position * record_bytes_ + at);
  }
}

void Slots::set_capacity(size_t capacity) {
  capacity_ = capacity;
  if (end_ <= capacity) return;
  size_ = end_ = capacity;
  if (std::exchange(first_free_, kNoRow) == kNoRow) return;
  for (size_t position = 0; position < end_; ++position) {
    if (tag(position).row == kNoRow) drop(position);
  }
}

void Slots::trim() {
  if (mapping_.bytes() > capacity_ * record_bytes_) mapping_.resize(capacity_ * record_bytes_);
}

}  // namespace longtail
