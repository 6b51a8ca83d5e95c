// A growing, collision-free map from int64 keys to rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/threads.h"
#include "table/bloom.h"
#include "table/gradient.h"
#include "table/rows.h"

namespace longtail {

struct EvictionPolicy {
  enum Kind { kIdle, kSmallNorm, kRecency, kFrequency } kind;
  int64_t limit;    // Steps for kIdle; rows for kRecency and kFrequency.
  float threshold;  // For kSmallNorm.
  int64_t every;
};

struct Settings {
  Init init = {};
  int64_t min_count = 0;  // 0: no filter. The counts are in the Bloom filter if there is one.
  size_t max_pending = SIZE_MAX;
  std::vector<EvictionPolicy> policies;  // Applied in this order.
};

struct Counters {
  uint64_t seed = 0;
  int64_t clock = 0;       // Steps that backward reached.
  int64_t updates = 0;     // Steps since the optimizer state began.
  int64_t admitted = 0;    // Rows that steps have created.
  int64_t evicted = 0;     // Rows that policies have removed,
  int64_t overflowed = 0;  // and those of them that a capacity took in the step that wrote them.
};

// Everything that a checkpoint holds of one table. Loading builds another and swaps it in.
struct Contents : Counters {
  Contents(size_t dim, Dtype dtype, std::vector<TierSpec> tiers)
      : rows({dim, dtype, std::move(tiers), {}}) {}

  Rows rows;
  Rows pending{{0, Dtype::kFloat32, {}, {}}};  // Ids that are counted exactly, but have no row yet.
  Bloom bloom;
  bool emptied = false;  // To make room for a load. It refuses use until that, or clear(), is done.
};

// No method locks: hold a TableLock, shared for const methods and exclusive for the others.
class Table : public Contents {
 public:
  Table(size_t width, Dtype dtype, std::vector<TierSpec> tiers)
      : Contents(width, dtype, std::move(tiers)), dim(width) {}

  size_t bytes() const { return rows.bytes() + pending.bytes() + bloom.bytes(); }

  // Inserts or overwrites, in `rows` or `pending`. The last of a repeated key wins.
  void upsert(Rows& target, std::span<const int64_t> keys, RowArrays<In> in);
  // In order: adds deltas[i] where the key existed and still does, and inserts it where the key did
  // not and still does not. Says which were applied. Throws a Fault if a sum is out of range.
  void accumulate(std::span<const int64_t> keys, const float* deltas, const bool* existed,
                  bool* applied);
  size_t remove(std::span<const int64_t> keys);
  void clear();  // Keeps the Counters.
  void empty_for_load();
  void close();

  const size_t dim;
  Settings settings;
  Gradient gradient;
  bool closed = false;
  mutable SharedMutex mutex;
};

// Writes keys' initial values in batches, the last of them when it goes out of scope.
class Initialiser {
 public:
  enum Format { kStored, kFloat32 };  // Either way, rounded as the table would store them.
  Initialiser(const Table& table, Format format);
  ~Initialiser() { flush(); }

  void write(int64_t key, void* row) {
    noises_[size_] = key_noise(table_.seed, key);
    rows_[size_] = row;
    if (++size_ == kBatch) flush();
  }

 private:
  static constexpr size_t kBatch = 64;
  void flush();

  const Table& table_;
  Format format_;
  Buffer<float> scratch_;  // Only for 16-bit tables.
  uint64_t noises_[kBatch];
  void* rows_[kBatch];
  size_t size_ = 0;
};

// Locks tables in one global order, so that calls on overlapping sets cannot deadlock.
// Throws a Fault if one is closed, or is emptied and the caller is not about to replace its rows.
class TableLock {
 public:
  enum Access { kRead, kWrite, kReplace };
  TableLock(std::span<Table* const> tables, Access access);
  TableLock(const TableLock&) = delete;
  ~TableLock() { unlock(); }

 private:
  void unlock();

  std::vector<Table*> tables_;
  Access access_;
};

}  // namespace longtail
