#include "table/row_store.h"

#include <algorithm>
#include <cstring>

#include "base/fault.h"
#include "base/threads.h"

namespace longtail {
namespace {

// A record is a Tag, a Head, the vector and the state, in a whole number of 8-byte words.
constexpr size_t kValueOffset = sizeof(Tag) + sizeof(RowStore::Head);
constexpr size_t kPieceBytes = 4 << 20;

}  // namespace

RowStore::RowStore(size_t dim, Dtype dtype, std::vector<TierSpec> specs, StateLayout layout)
    : dim_(dim),
      dtype_(dtype),
      value_bytes_(dim * (dtype == Dtype::kFloat32 ? 4 : 2)),
      layout_(std::move(layout)),
      specs_(std::move(specs)),
      tiers_(new_tiers(layout_, specs_)) {}

size_t RowStore::state_offset() const { return round_up(kValueOffset + value_bytes_, 4); }

std::unique_ptr<Tiers> RowStore::new_tiers(const StateLayout& layout,
                                           std::vector<TierSpec> specs) const {
  if (specs.empty()) return nullptr;
  const size_t bytes = state_offset() + layout.width(dim_) * sizeof(float);
  return std::make_unique<Tiers>(std::move(specs), round_up(bytes, 8));
}

Block RowStore::block_of(char* records, size_t stride) const {
  return {{records + sizeof(Tag), stride},
          {records + sizeof(Tag) + offsetof(Head, usage), stride},
          {records + kValueOffset, stride},
          {records + state_offset(), stride}};
}

Block RowStore::resident() const {
  return {{keys_.as<char>(), sizeof(int64_t)},
          {usages_.as<char>(), sizeof(Usage)},
          {values_.as<char>(), value_bytes_},
          {states_.as<char>(), state_width() * sizeof(float)}};
}

size_t RowStore::bytes() const {
  const size_t row = sizeof(Head) + value_bytes_ + state_width() * sizeof(float);
  return (tiers_ ? tiers_->memory_bytes() : end_ * row) + released_.size() * sizeof(uint32_t);
}

void RowStore::set_top_limit(size_t bytes) {
  tiers_->set_top_limit(bytes);
  specs_[0].limit = bytes;
}

void RowStore::move_to(std::vector<TierSpec> specs) {
  std::unique_ptr<Tiers> tiers = new_tiers(layout_, specs);
  if (!tiers) return;
  tiers->reserve(reserved_);
  const size_t stride = tiers->record_bytes(), most = kPieceBytes / stride + 1;
  const size_t state_bytes = state_width() * sizeof(float);
  const Buffer<char> records(std::min(end_, most) * stride, 0);
  const Block from = resident(), to = block_of(records.data(), stride);
  Region keys = std::move(keys_), usages = std::move(usages_);
  Region values = std::move(values_), states = std::move(states_);
  specs_ = std::move(specs);
  tiers_ = std::move(tiers);  // From here on a failure is theirs, and they refuse all use.
  for (size_t row = 0; row < end_;) {
    const size_t n = std::min(most, end_ - row);
    for (size_t i = 0; i < n; ++i, ++row) {
      tag_of(&records[i * stride]).row = from.usages.at(row)->count < 0 ? kNoRow : row;
      *to.keys.at(i) = *from.keys.at(row);
      *to.usages.at(i) = *from.usages.at(row);
      std::memcpy(to.values.at(i), from.values.at(row), value_bytes_);
      if (state_bytes) std::memcpy(to.states.at(i), from.states.at(row), state_bytes);
    }
    tiers_->write(records.data(), n, false);
    keys.release_before(row * sizeof(int64_t));
    usages.release_before(row * sizeof(Usage));
    values.release_before(row * value_bytes_);
    states.release_before(row * state_bytes);
  }
}

void RowStore::check() const {
  if (tiers_) tiers_->check();
}

void RowStore::reserve(size_t extra) {
  check();
  const size_t rows = end_ + extra - std::min(extra, released_.size());
  if (rows <= reserved_) return;
  if (rows >= kNoRow) throw Fault{"table_full", 0, 0, static_cast<int64_t>(rows), kNoRow - 1};
  if (tiers_) {
    tiers_->reserve(rows);
  } else {
    keys_.reserve(rows * sizeof(int64_t));
    usages_.reserve(rows * sizeof(Usage));
    values_.reserve(rows * value_bytes_);
    states_.reserve(rows * state_width() * sizeof(float));
  }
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
  usages_.list_new_pages(end_ * sizeof(Usage), pages);
  values_.list_new_pages(end_ * value_bytes_, pages);
  states_.list_new_pages(end_ * state_width() * sizeof(float), pages);
  longtail::populate(pages);
}

void RowStore::reserve_released(size_t extra) {
  if (released_.size() + extra > released_.capacity())
    released_.reserve(2 * released_.size() + extra);
}

void RowStore::release(uint32_t row) {
  released_.push_back(row);
  if (tiers_) return tiers_->remove(row);
  usage(row).count = -1;
}

void RowStore::visit(std::span<const uint32_t> rows, Access access, size_t cost,
                     const Visitor& body) const {
  const auto in_parallel = [&](const Block& block, const uint32_t* at, size_t first, size_t n) {
    parallel_for(n, cost, [&](size_t a, size_t b) { body(block, at, first + a, first + b); });
  };
  if (!tiers_) return in_parallel(resident(), rows.data(), 0, rows.size());
  const size_t stride = tiers_->record_bytes(), most = kPieceBytes / stride + 1;
  const Buffer<char> records(std::min(rows.size(), most) * stride);
  const Buffer<uint32_t> at(rows.size());
  for (size_t first = 0; first < rows.size(); first += most) {
    const auto piece = rows.subspan(first, std::min(most, rows.size() - first));
    if (access >= kCreate) {
      std::memset(records.data(), 0, piece.size() * stride);
      for (size_t i = 0; i < piece.size(); ++i) tag_of(&records[i * stride]).row = piece[i];
    } else {
      tiers_->read(piece, records.data(), access == kLookUp);
    }
    for (size_t i = 0; i < piece.size(); ++i) at[first + i] = piece[i] == kNoRow ? kNoRow : i;
    in_parallel(block_of(records.data(), stride), at.data(), first, piece.size());
    if (access >= kEdit) tiers_->write(records.data(), piece.size(), access == kCreateHot);
  }
}

void RowStore::sweep(Access access, const std::function<void(const Run&)>& body) const {
  if (!tiers_) return body({resident(), end_, {}});
  tiers_->sweep(access == kEdit, [&](char* records, size_t n) {
    const size_t stride = tiers_->record_bytes();
    const Run run = {block_of(records, stride), n, {records, stride}};
    for (size_t i = 0; i < n; ++i) {
      if (run.number(i) == kNoRow) run.block.usages.at(i)->count = -1;
    }
    body(run);
  });
}

size_t RowStore::list(size_t& cursor, std::span<uint32_t> rows) const {
  if (tiers_) return tiers_->list(cursor, rows);
  size_t filled = 0;
  for (; filled < rows.size() && cursor < end_; ++cursor) {
    rows[filled] = cursor;
    filled += usage(cursor).count >= 0;
  }
  return filled;
}

RowStore::Head RowStore::stored_head(uint32_t row) const {
  const Buffer<char> record(tiers_->record_bytes());
  tiers_->read({&row, 1}, record.data(), false);
  return *reinterpret_cast<const Head*>(&record[sizeof(Tag)]);
}

void RowStore::reset_state(const StateLayout& layout, float* state) const {
  const size_t first = layout.shape.vectors > 0 ? dim_ : std::min<size_t>(layout.shape.scalars, 1);
  std::fill_n(state, first, layout.shape.initial);
  std::fill_n(state + first, layout.width(dim_) - first, 0.0f);
}

bool RowStore::has_layout(const StateLayout& layout) const {
  return layout.name == layout_.name && layout.width(dim_) == state_width();
}

RowStore::Room RowStore::room_for(const StateLayout& layout) const {
  if (has_layout(layout)) return {};
  if (!tiers_) return {Region(reserved_ * layout.width(dim_) * sizeof(float)), nullptr};
  // Records change size, so all are copied to new tiers. Until the old cache is gone, the new one
  // gets only what that leaves of the limit.
  std::vector<TierSpec> specs = specs_;
  if (has_cache()) specs[0].limit -= std::min(specs[0].limit, tiers_->stats()[0].bytes);
  std::unique_ptr<Tiers> tiers = new_tiers(layout, std::move(specs));
  tiers->reserve(reserved_);
  const size_t from = tiers_->record_bytes(), to = tiers->record_bytes();
  std::exception_ptr error;  // Thrown inside the sweep, it would count against the old tiers.
  tiers_->sweep(false, [&](char* records, size_t n) {
    try {
      if (error) return;
      const Buffer<char> copies(n * to, 0);
      for (size_t i = 0; i < n; ++i) {
        std::memcpy(&copies[i * to], records + i * from, state_offset());
        reset_state(layout, block_of(copies.data(), to).states.at(i));
      }
      tiers->write(copies.data(), n, false);
    } catch (...) {
      error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
  return {Region(), std::move(tiers)};
}

void RowStore::set_layout(StateLayout layout, Room room) {
  const bool keep = has_layout(layout);
  layout_ = std::move(layout);
  if (keep) return;
  states_ = std::move(room.states);
  tiers_ = std::move(room.tiers);
  if (has_cache()) tiers_->set_top_limit(specs_[0].limit);
  if (tiers_) return;
  parallel_for(end_, state_width(), [&, states = resident().states](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) reset_state(states.at(row));
  });
}

}  // namespace longtail
