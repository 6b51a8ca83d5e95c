// A set of keyed rows: the index, the store, and all that must hear of a row's coming and going.
#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "table/changes.h"
#include "table/index.h"
#include "table/row_store.h"
#include "table/victims.h"

namespace longtail {

// Whole rows as parallel arrays, with float32 vectors. A null array is left out.
template <template <class> class Pointer>
struct RowArrays {
  Pointer<float> values;
  Pointer<float> states;
  Pointer<int64_t> counts;
  Pointer<int64_t> last_steps;
};
template <class T>
using In = const T*;
template <class T>
using Out = T*;

// The keys that find() gave no row, and where they were in the batch.
struct Absent {
  Absent() = default;
  Absent(std::span<const int64_t> batch, const uint32_t* rows, size_t count);

  Buffer<int64_t> keys;
  Buffer<uint32_t> positions;
};

class Rows {
 public:
  explicit Rows(RowStore empty) : store(std::move(empty)) {}

  size_t size() const { return index_.size(); }
  size_t bytes() const;
  // Two equal epochs mean that no key has gained or lost a row in between.
  uint64_t epoch() const { return epoch_; }
  // Changes with every insert() and write(), so that a cache of the rows knows when to let go.
  uint64_t revision() const { return revision_; }
  // A salted hash of which key has which row. Sets that gain and lose the same keys in the same
  // order, as a feature's vectors and its first-order weights do, share it, and so their probes.
  uint64_t placement() const { return placement_; }

  // Writes each key's row number, or kNoRow. Returns how many were absent.
  size_t find(std::span<const int64_t> keys, uint32_t* rows) const;
  // kNoRow gives zeros, and must not be there if `keys` are wanted.
  void read(std::span<const uint32_t> rows, RowArrays<Out> out,
            RowStore::Access access = RowStore::kRead, int64_t* keys = nullptr) const;

  // Does all the allocation that the next `extra` new rows need.
  void reserve(size_t extra);
  // Gives these distinct, absent keys rows with fresh state, in reserved room, and lets `fill`
  // write their vectors. `counts` may be null, for zeros. A key that is not new empties the set and
  // throws.
  Buffer<uint32_t> create(std::span<const int64_t> keys, const int64_t* counts, int64_t clock,
                          RowStore::Access access, const RowStore::Visitor& fill);
  // As create() and then write(), in one pass.
  void insert(std::span<const int64_t> keys, const int64_t* counts, const uint32_t* sources,
              RowArrays<In> in, int64_t clock);
  // Writes element sources[k] of the arrays, or element k if that is null, to rows[k], which are
  // distinct or kNoRow.
  void write(std::span<const uint32_t> rows, const uint32_t* sources, RowArrays<In> in,
             int64_t clock);

  // Takes back rows that a device updated. Their usage and the change log have heard of it already.
  void restore(std::span<const uint32_t> rows, const float* values, const float* states);

  size_t remove(std::span<const int64_t> keys);
  // Removes rows in the order of a queue: at most `most`, and only while their rank is below
  // `limit`. Returns how many of them were last written at `clock`.
  size_t remove_lowest(VictimQueue& queue, size_t most, int64_t limit, int64_t clock);
  void clear();

  RowStore store;
  ChangeLog changes;
  VictimQueue by_recency{&Usage::last_step};
  VictimQueue by_count{&Usage::count};

 private:
  RowStore::Visitor writer(const uint32_t* sources, RowArrays<In> in, int64_t clock);
  void release(uint32_t row, int64_t key);
  static uint64_t new_epoch();

  Index index_;
  uint64_t epoch_ = new_epoch();
  uint64_t revision_ = new_epoch();
  uint64_t placement_ = 0;
};

}  // namespace longtail
