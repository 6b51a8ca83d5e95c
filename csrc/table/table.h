// A growing, collision-free map from int64 keys to rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/threads.h"
#include "table/gradient.h"
#include "table/index.h"
#include "table/row_store.h"

namespace longtail {

// Whole rows as parallel arrays, for saving and loading. A null array is left out.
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

// Everything that a checkpoint holds of one table. Loading builds another and swaps it in.
struct Contents {
  explicit Contents(size_t dim) : store(dim) {}

  Init init = {};
  uint64_t seed = 0;
  int64_t clock = 0;    // Steps that backward reached.
  int64_t updates = 0;  // Steps since the optimizer state began.
  Index index;
  RowStore store;
};

// No method locks: hold a TableLock, shared for const methods and exclusive for the others.
class Table : public Contents {
 public:
  explicit Table(size_t width) : Contents(width), dim(width) {}

  // Writes each key's row number, or kNoRow. Returns how many were absent.
  size_t find(std::span<const int64_t> keys, uint32_t* rows) const;

  // Copies rows out; kNoRow gives zeros.
  void read(std::span<const uint32_t> rows, RowArrays<Out> out) const;

  // Inserts or overwrites. The last of a repeated key wins.
  void upsert(std::span<const int64_t> keys, RowArrays<In> in);
  size_t remove(std::span<const int64_t> keys);
  void clear();  // Keeps the clocks.
  void swap_contents(Table& other);
  void close();

  // Does all the allocation that the next `extra` new rows need.
  void reserve(size_t extra);
  // Gives each of these distinct keys whose row is kNoRow a new one, in reserved room.
  void create(std::span<const int64_t> keys, uint32_t* rows, bool initialise);

  const size_t dim;
  Gradient gradient;
  uint64_t epoch = 0;  // Advances whenever a key gains or loses its row.
  bool closed = false;
  mutable SharedMutex mutex;
};

// Writes keys' initial values in batches, the last of them when it goes out of scope.
class Initialiser {
 public:
  explicit Initialiser(const Table& table) : table_(table) {}
  ~Initialiser() { flush(); }

  void write(int64_t key, float* row) {
    noises_[size_] = key_noise(table_.seed, key);
    rows_[size_] = row;
    if (++size_ == kBatch) flush();
  }

 private:
  static constexpr size_t kBatch = 64;
  void flush();

  const Table& table_;
  uint64_t noises_[kBatch];
  float* rows_[kBatch];
  size_t size_ = 0;
};

// Locks tables in one global order, so that calls on overlapping sets cannot deadlock.
// Throws a Fault if one is closed.
class TableLock {
 public:
  enum Access { kRead, kWrite };
  TableLock(std::span<Table* const> tables, Access access);
  TableLock(const TableLock&) = delete;
  ~TableLock() { unlock(); }

 private:
  void unlock();

  std::vector<Table*> tables_;
  Access access_;
};

}  // namespace longtail
