// Where rows live: a key, a usage record, a vector and optimizer state for each row number.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/region.h"
#include "kernels/kernels.h"
#include "storage/tiers.h"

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

// In plain memory, each part of a row has an array of its own, so a lookup reads vectors only and
// the state can come and go. With storage tiers, a row is one record, and work is done on copies,
// a bounded piece at a time. Callers see a Block either way, and so compute the same bits.
//
// A row keeps its number until it is released.
class RowStore {
 public:
  enum Access {
    kRead,
    kLookUp,  // A read that counts as a use of the rows.
    kEdit,    // Of distinct rows.
    kCreate,  // Of rows fresh from allocate(), whose every part the body must write.
    kCreateHot,
  };
  // For each i in [begin, end), row rows[i] is at at[i] in the block. kNoRow stays kNoRow.
  using Visitor = std::function<void(const Block&, const uint32_t* at, size_t begin, size_t end)>;
  // The block has n rows or holes, and the ith one's number is number(i).
  struct Run {
    Block block;
    size_t size;
    Strided<Tag> tags;

    uint32_t number(size_t i) const { return tags.first ? tags.at(i)->row : i; }
  };
  struct Head {
    int64_t key;
    Usage usage;
  };
  struct Room {
    Region states;
    std::unique_ptr<Tiers> tiers;
  };

  RowStore(size_t dim, Dtype dtype, std::vector<TierSpec> specs, StateLayout layout);
  RowStore emptied() const { return {dim_, dtype_, specs_, layout_}; }

  size_t dim() const { return dim_; }
  size_t end() const { return end_; }  // Row numbers are below this.
  size_t size() const { return end_ - released_.size(); }
  size_t reserved() const { return reserved_; }
  Dtype dtype() const { return dtype_; }
  size_t bytes() const;  // Of memory.
  Tiers* tiers() const { return tiers_.get(); }
  void set_top_limit(size_t bytes);
  // Moves the rows from plain memory into tiers, and frees that memory as it goes. They keep their
  // numbers. Running out of room changes nothing.
  void move_to(std::vector<TierSpec> specs);
  void check() const;  // Throws if the tiers have failed.

  void reserve(size_t extra);  // Does all the allocation that the next `extra` rows need.
  uint32_t allocate();
  void populate();  // Speeds up the first writes to the rows allocated so far.
  void reserve_released(size_t extra);
  void release(uint32_t row);

  // Calls the body on ranges that cover `rows`, on several threads. One row costs it `cost`.
  void visit(std::span<const uint32_t> rows, Access access, size_t cost, const Visitor& body) const;
  // Every live row once, in no set order, with kRead or kEdit. The body must not call the store.
  void sweep(Access access, const std::function<void(const Run&)>& body) const;
  // Fills `rows` with live ones from `cursor` on, and returns how many. See Tiers::list.
  size_t list(size_t& cursor, std::span<uint32_t> rows) const;
  // All rows, by number, until the next reserve(). Only without tiers.
  Block resident() const;

  bool is_live(uint32_t row) const { return tiers_ ? tiers_->has(row) : usage(row).count >= 0; }
  Head head(uint32_t row) const { return tiers_ ? stored_head(row) : Head{key(row), usage(row)}; }
  void prefetch_head(uint32_t row) const {
    if (tiers_) return tiers_->start_reading({&row, 1});
    __builtin_prefetch(&usage(row));
    __builtin_prefetch(&key(row));
  }

  const StateLayout& layout() const { return layout_; }
  size_t state_width() const { return layout_.width(dim_); }
  bool has_layout(const StateLayout& layout) const;
  void reset_state(float* state) const { reset_state(layout_, state); }
  // A change of layout has two halves, so that only the first can fail: make room for the rows
  // reserved so far, then give every row fresh state there. No row may change in between. An equal
  // layout keeps its state.
  Room room_for(const StateLayout& layout) const;
  void set_layout(StateLayout layout, Room room);

 private:
  const int64_t& key(size_t row) const { return keys_.as<int64_t>()[row]; }
  Usage& usage(size_t row) const { return usages_.as<Usage>()[row]; }
  Head stored_head(uint32_t row) const;
  void reset_state(const StateLayout& layout, float* state) const;
  size_t state_offset() const;
  std::unique_ptr<Tiers> new_tiers(const StateLayout& layout, std::vector<TierSpec> specs) const;
  bool has_cache() const {
    return specs_.size() > 1 && specs_[0].kind == TierSpec::kMemory &&
           specs_.back().limit == SIZE_MAX;
  }
  Block block_of(char* records, size_t record_bytes) const;

  size_t dim_;
  Dtype dtype_;
  size_t value_bytes_;
  size_t end_ = 0;
  size_t reserved_ = 0;
  StateLayout layout_;
  std::vector<uint32_t> released_;
  Region keys_, usages_, values_, states_;
  std::vector<TierSpec> specs_;
  std::unique_ptr<Tiers> tiers_;
};

}  // namespace longtail
