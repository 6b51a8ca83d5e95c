// Where rows live: a key, a usage record, a vector and optimizer state for each row number.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/region.h"
#include "kernels/kernels.h"

namespace longtail {

inline float largest_value(Dtype dtype) {
  return dtype == Dtype::kFloat32    ? 0x1.fffffep127f
         : dtype == Dtype::kBfloat16 ? 0x1.fep127f
                                     : 65504;
}

// The optimizer state that each row carries. No name means no state.
struct StateLayout {
  std::string name;
  StateShape shape = {};

  size_t width(size_t dim) const { return shape.vectors * dim + shape.scalars; }
};

// Each part of a row has an array of its own, so a lookup reads vectors only and the state can
// come and go. A row keeps its number until it is released; reserve() moves its address.
//
// This is the seam for storage tiers. The index knows only row numbers, and the kernels only the
// addresses that this class gives for a whole batch of distinct keys.
class RowStore {
 public:
  RowStore(size_t dim, Dtype dtype)
      : dim_(dim), dtype_(dtype), value_bytes_(dim * (dtype == Dtype::kFloat32 ? 4 : 2)) {}

  size_t dim() const { return dim_; }
  size_t end() const { return end_; }  // Row numbers are below this.
  size_t size() const { return end_ - released_.size(); }
  size_t reserved() const { return reserved_; }
  Dtype dtype() const { return dtype_; }
  size_t bytes() const;

  void reserve(size_t extra);  // Does all the allocation that the next `extra` rows need.
  uint32_t allocate();         // The row's contents are unspecified until start().
  void populate();             // Speeds up the first writes to the rows allocated so far.
  void start(uint32_t row, int64_t key, Usage usage);  // With fresh state; the vector is left.
  void reserve_released(size_t extra);
  void release(uint32_t row);
  bool is_live(size_t row) const { return usage(row).count >= 0; }

  const int64_t& key(size_t row) const { return keys_.as<int64_t>()[row]; }
  Usage& usage(size_t row) const { return usage_.as<Usage>()[row]; }
  void* value(size_t row) const { return values_.as<char>() + row * value_bytes_; }
  float* state(size_t row) const { return states_.as<float>() + row * state_width(); }
  void prefetch_usage(size_t row) const {
    __builtin_prefetch(&usage(row));
    __builtin_prefetch(&key(row));
  }

  const StateLayout& layout() const { return layout_; }
  size_t state_width() const { return layout_.width(dim_); }
  bool has_layout(const StateLayout& layout) const;
  // A change of layout has two halves, so that only the first can fail: make room for the rows
  // reserved so far, then give every row fresh state there. An equal layout keeps its state.
  Region room_for(const StateLayout& layout) const;
  void set_layout(StateLayout layout, Region room);

 private:
  void reset_state(size_t row) const;

  size_t dim_;
  Dtype dtype_;
  size_t value_bytes_;
  size_t end_ = 0;
  size_t reserved_ = 0;
  StateLayout layout_;
  Region keys_, usage_, values_, states_;
  std::vector<uint32_t> released_;
};

}  // namespace longtail
