#include "device/staging.h"

#include <algorithm>
#include <stdexcept>

namespace longtail::device {

void Staging::survey(std::span<const uint32_t> rows) {
  if (!mirror_->outgoing.keys.empty()) throw std::logic_error("rows are still on their way back");
  Tier& tier = mirror_->tier;
  tier.follow(mirror_->table->rows);
  generation_ = tier.generation();
  borrowed_ = mirror_->has_borrowed() ? mirror_->borrowed.revision : 0;
  if (use_ == kNone) return;
  places_.resize(rows.size());
  if (borrowed_) {
    const Buffer<int32_t>& lent = mirror_->borrowed.places;
    std::ranges::transform(rows, places_.begin(),
                           [&](uint32_t row) { return row < lent.size() ? lent[row] : kNowhere; });
  } else {
    tier.find(rows, use_ != kUpdate, places_.data());
  }
  missed_.resize(rows.size());
  absent_.resize(rows.size());
  size_t missed = 0, absent = 0;
  for (size_t k = 0; k < rows.size(); ++k) {
    missed_[missed] = absent_[absent] = k;
    missed += (places_[k] < 0) & (rows[k] != kNoRow);
    absent += rows[k] == kNoRow;
  }
  missed_.resize(missed);
  absent_.resize(absent);
}

bool Staging::is_stale() const {
  return mirror_->tier.generation() != generation_ ||
         (borrowed_ && borrowed_ != mirror_->table->rows.revision());
}

size_t Staging::wanted() const {
  return mirror_->tier.wanted(missed_.size() + (use_ == kUpdate ? absent_.size() : 0));
}

void Staging::lay_out_places(Layout& layout, Job& job) const {
  job.dim = mirror_->table->dim;
  job.places = layout.take(places_.size());
  job.slots = layout.take(mirror_->tier.limit ? missed_.size() + absent_.size() : 0);
}

void Staging::lay_out_rows(Layout& layout, Job& job) const {
  const Rows& rows = mirror_->table->rows;
  const Tier& tier = mirror_->tier;
  const size_t all = missed_.size() + absent_.size();
  job.values = layout.take(all * job.dim);
  if (borrowed_) {
    job.tier = mirror_->borrowed.address;
    job.stride = 1;
  }
  if (!tier.limit) return;
  const size_t whole = use_ == kUpdate ? all : missed_.size();
  job.tier = tier.address();
  job.stride = tier.stride();
  job.width = rows.store.state_width();
  job.states = layout.take(whole * job.width);
  job.tags = tag_words(rows) ? layout.take(whole * tag_words(rows)) : 0;
}

void Staging::fill(std::span<const int64_t> keys, std::span<const uint32_t> rows, Arena arena,
                   Job& job) {
  if (use_ == kNone) return;
  if (use_ == kUpdate) note_created(rows);
  const size_t n = missed_.size();
  const Buffer<uint32_t> fetched(n);
  for (size_t i = 0; i < n; ++i) {
    fetched[i] = rows[missed_[i]];
    places_[missed_[i]] = ~static_cast<int32_t>(i);
  }
  float* values = arena.at<float>(job.values);
  float* states = job.width ? arena.at<float>(job.states) : nullptr;
  mirror_->table->rows.read(fetched, {values, states, nullptr, nullptr},
                            use_ == kUpdate ? RowStore::kRead : RowStore::kLookUp);
  if (int64_t* tags = arena.at<int64_t>(job.tags)) {
    for (size_t i = 0; i < n; ++i) tags[i] = keys[missed_[i]];
  }
  if (use_ != kUpdate) {
    write_absent(keys, values + n * job.dim);
    mirror_->hits += keys.size() - n - absent_.size();
    mirror_->misses += n;
  }
  if (mirror_->tier.limit) move_in(keys, fetched, arena, job);
  std::copy(places_.begin(), places_.end(), arena.at<int32_t>(job.places));
}

void Staging::note_created(std::span<const uint32_t> rows) {
  for (uint32_t k : absent_) {
    if (rows[k] == kNoRow) continue;
    mirror_->tier.release(rows[k]);
    missed_.push_back(k);
  }
}

void Staging::write_absent(std::span<const int64_t> keys, float* values) {
  const Table& table = *mirror_->table;
  const bool initialise = use_ == kReadInitial && table.settings.min_count == 0;
  parallel_for(absent_.size(), 2 * table.dim, [&](size_t begin, size_t end) {
    Initialiser initialiser(table, Initialiser::kFloat32);
    for (size_t j = begin; j < end; ++j) {
      places_[absent_[j]] = ~static_cast<int32_t>(missed_.size() + j);
      if (initialise) {
        initialiser.write(keys[absent_[j]], values + j * table.dim);
      } else {
        std::fill_n(values + j * table.dim, table.dim, 0.0f);
      }
    }
  });
}

void Staging::move_in(std::span<const int64_t> keys, std::span<const uint32_t> fetched, Arena arena,
                      Job& job) {
  Tier& tier = mirror_->tier;
  const size_t n = fetched.size();
  Outgoing out = {Buffer<int64_t>(n), Buffer<uint32_t>(n, kNoRow), job.values, job.states};
  tier.reserve(fetched);
  size_t moves = 0, leaving = 0;
  for (uint32_t slot; moves < n && (slot = tier.choose()) != kNoRow; ++moves) {
    out.keys[moves] = tier.slot(slot).key;
    if (tier.is_dirty(slot)) {
      out.rows[moves] = tier.slot(slot).row;
      leaving = moves + 1;
    }
    tier.assign(slot, keys[missed_[moves]], fetched[moves]);
    places_[missed_[moves]] = arena.at<int32_t>(job.slots)[moves] = slot;
  }
  job.moves = moves;
  if (use_ == kUpdate) {
    for (size_t i = moves; i < n; leaving = ++i) {
      out.keys[i] = keys[missed_[i]];
      out.rows[i] = fetched[i];
    }
    for (int32_t place : places_) {
      if (place >= 0) tier.mark_dirty(place);
    }
  }
  job.leaving = leaving;
  out.keys.resize(leaving);
  out.rows.resize(leaving);
  mirror_->outgoing = std::move(out);
}

}  // namespace longtail::device
