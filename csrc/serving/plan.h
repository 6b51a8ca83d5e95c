// The lookups that fill a dense network's inputs, read straight from the stored rows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "keys/sharing.h"
#include "lookup/bags.h"
#include "serving/layer.h"

namespace longtail::serving {

// Which row of a table stands for a key.
struct Source {
  size_t table;
  Sharing sharing;
};

enum class Combine { kConcat, kAdd, kMul, kFirst };  // kFirst: the first source that has a row.

// One feature's bags, as some columns of one output. A key with no row reads as zeros.
struct Lookup {
  size_t feature;
  std::vector<Source> sources;
  Combine combine;
  Mode mode;
  bool weighted;   // Whether the keys' weights count in pooling.
  float max_norm;  // Longer vectors are scaled down to it. 0 for none.
  std::optional<int64_t> padding;
  size_t output;
  size_t column;  // Where it starts in a row of the output.
  // 0 pools each bag. Otherwise a row of the output is positions of this many floats, which hold
  // the bag's last keys and then zeros.
  size_t step;
  std::optional<size_t> tally;  // The pair of counters for its keys, and those with no row.
};

// The bags of all features, feature after feature.
struct Bags {
  std::span<const int64_t> keys;
  std::span<const int64_t> offsets;
  const float* weights;  // One for each key, or null.
  size_t count;          // For each feature.
};

struct Output {
  float* data;
  size_t rows;
  size_t width;
};

// Immutable, so any threads may share it. Calls throw std::invalid_argument on arguments that do
// not fit it, before they write anything.
class Plan {
 public:
  Plan(std::vector<Shape> shapes, std::vector<Lookup> lookups);

  // `layers` go from the newest to the oldest. If there is one bag for each feature, it fills all
  // the rows of an output. Counters are added to atomically, and may be empty. With `by_bag`, each
  // bag has an equal part of them to itself.
  void run(std::span<const Layer* const> layers, const Bags& bags, std::span<const Output> outputs,
           std::span<int64_t> counters, bool by_bag) const;

  // For each table, the keys that `run` would look for, sorted and distinct.
  std::vector<std::vector<int64_t>> wanted(const Bags& bags) const;

 private:
  void check(const Bags& bags) const;

  std::vector<Shape> shapes_;
  std::vector<Lookup> lookups_;
  std::vector<size_t> dims_;  // Of each lookup's vectors.
};

}  // namespace longtail::serving
