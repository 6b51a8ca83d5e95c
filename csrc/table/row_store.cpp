#include "table/row_store.h"

#include <algorithm>

#include "base/fault.h"
#include "base/threads.h"

namespace longtail {

size_t RowStore::bytes() const {
  const size_t row = sizeof(int64_t) + sizeof(Usage) + value_bytes_ + state_width() * sizeof(float);
  return end_ * row + released_.size() * sizeof(uint32_t);
}

void RowStore::reserve(size_t extra) {
  const size_t rows = end_ + extra - std::min(extra, released_.size());
  if (rows <= reserved_) return;
  if (rows >= kNoRow) throw Fault{"table_full", 0, 0, static_cast<int64_t>(rows), kNoRow - 1};
  keys_.reserve(rows * sizeof(int64_t));
  usage_.reserve(rows * sizeof(Usage));
  values_.reserve(rows * value_bytes_);
  states_.reserve(rows * state_width() * sizeof(float));
  reserved_ = rows;
}

uint32_t RowStore::allocate() {
  if (released_.empty()) return end_++;
  const uint32_t row = released_.back();
  released_.pop_back();
  return row;
}

void RowStore::populate() {
  std::vector<char*> pages;
  keys_.list_new_pages(end_ * sizeof(int64_t), pages);
  usage_.list_new_pages(end_ * sizeof(Usage), pages);
  values_.list_new_pages(end_ * value_bytes_, pages);
  states_.list_new_pages(end_ * state_width() * sizeof(float), pages);
  longtail::populate(pages);
}

void RowStore::start(uint32_t row, int64_t key, Usage first_usage) {
  keys_.as<int64_t>()[row] = key;
  usage(row) = first_usage;
  reset_state(row);
}

void RowStore::reserve_released(size_t extra) {
  if (released_.size() + extra > released_.capacity())
    released_.reserve(2 * released_.size() + extra);
}

void RowStore::release(uint32_t row) {
  released_.push_back(row);
  usage(row).count = -1;
}

void RowStore::reset_state(size_t row) const {
  const size_t first =
      layout_.shape.vectors > 0 ? dim_ : std::min<size_t>(layout_.shape.scalars, 1);
  std::fill_n(state(row), first, layout_.shape.initial);
  std::fill_n(state(row) + first, state_width() - first, 0.0f);
}

bool RowStore::has_layout(const StateLayout& layout) const {
  return layout.name == layout_.name && layout.width(dim_) == state_width();
}

Region RowStore::room_for(const StateLayout& layout) const {
  return Region(has_layout(layout) ? 0 : reserved_ * layout.width(dim_) * sizeof(float));
}

void RowStore::set_layout(StateLayout layout, Region room) {
  const bool keep = has_layout(layout);
  layout_ = std::move(layout);
  if (keep) return;
  states_ = std::move(room);
  parallel_for(end_, state_width(), [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) reset_state(row);
  });
}

}  // namespace longtail
