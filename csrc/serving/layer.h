// The rows of all of a bundle's tables, held as they are stored: a whole version, or a delta on
// one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/arena.h"
#include "base/region.h"
#include "base/threads.h"
#include "table/index.h"

namespace longtail::serving {

// kInt8 is `dim` signed bytes and then the float32 that scales them.
enum class Encoding { kFloat32, kFloat16, kInt8 };

struct Shape {
  size_t dim;
  Encoding encoding;

  size_t row_bytes() const;
  bool operator==(const Shape&) const = default;
};

// A base forgets a removed key. An overlay remembers it, so as to hide the rows of older layers.
//
// Writers lock the layer themselves. Readers hold `mutex` shared for as long as they use a row, and
// take the locks of a stack of layers from the newest to the oldest. All that `find` reads is in
// the arena, if this process owns one.
class Layer {
 public:
  Layer(std::span<const Shape> shapes, bool overlay);

  std::span<const Shape> shapes() const { return shapes_; }
  size_t size(size_t table) const;  // In an overlay, removed keys count too.
  size_t bytes() const;

  // Sets the keys' rows, or removes the keys if `rows` is null. A key that is repeated within one
  // call throws std::invalid_argument, and empties the table.
  void put(size_t table, std::span<const int64_t> keys, const uint8_t* rows);

  // Writes an overlay's changes into this base, a few at a time so that readers hardly wait. Only
  // readers that look through that overlay may be at work: they see no change.
  void absorb(const Layer& overlay);

  // Points found[i] at the row of keys[i], or at null if it was removed. Leaves it as it is where
  // this layer knows nothing of the key. `numbers` is scratch of the keys' size.
  void find(size_t table, std::span<const int64_t> keys, uint32_t* numbers,
            const uint8_t** found) const {
    if (number(table, keys, numbers)) point(table, {numbers, keys.size()}, found);
  }
  // Its two halves. The first says whether any key has a row number.
  bool number(size_t table, std::span<const int64_t> keys, uint32_t* numbers) const {
    return tables_[table].index.find(keys, numbers) < keys.size();
  }
  void point(size_t table, std::span<const uint32_t> numbers, const uint8_t** found) const;

  // Whether two tables have the same keys at the same row numbers, as a feature's vectors and its
  // first-order weights tend to. It is wrong with a chance of 2^-64, whatever the keys.
  bool are_twins(size_t table, size_t other) const {
    return tables_[table].digest == tables_[other].digest;
  }
  void prefetch(size_t table, int64_t key) const { tables_[table].index.prefetch(key); }

  mutable SharedMutex mutex;

 private:
  struct Rows {
    Index index;
    Region data;
    size_t used = 0;              // Row numbers that have been handed out.
    uint64_t digest = 0;          // The sum of `digest_of` each key and its row number.
    std::vector<uint32_t> free;   // In a base: those that were given back.
    std::vector<int64_t> keys;    // In an overlay: by row number.
    arena::Vector<bool> removed;  // Likewise.
  };

  uint64_t digest_of(int64_t key, uint32_t number) const {
    return mix64(mix64(salt_ ^ key) + number);
  }
  std::vector<uint32_t> place(size_t table, std::span<const int64_t> keys);
  void erase(size_t table, std::span<const int64_t> keys);

  arena::Vector<Shape> shapes_;
  arena::Vector<Rows> tables_;
  bool overlay_;
  uint64_t salt_ = random_salt();
};

}  // namespace longtail::serving
