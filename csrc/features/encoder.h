// Turns raw columns into bags of keys and a matrix of numbers, one pass a feature.
#pragma once

#include <bit>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "features/column.h"
#include "features/values.h"

namespace longtail::features {

constexpr size_t kMaxList = 100'000;  // The most keys that one row gives one feature.

struct BadCell {
  size_t row;
  size_t column;
  Problem problem;
  int64_t item;  // Which of a list's items, or -1.
};

struct Input {
  std::span<const Column> columns;  // Each has `rows` cells, or one for all rows.
  size_t rows;
  Decimal decimal;

  // Programs that write decimal commas still print lists with points.
  Decimal decimal_in_lists() const {
    return decimal == Decimal::kComma ? Decimal::kUnknown : decimal;
  }
};

// The bags of the keyed features, feature after feature. A bad cell leaves its row unspecified.
struct Encoded {
  Buffer<int64_t> keys;
  Buffer<int64_t> offsets;
  Buffer<float> numbers;  // (rows, width)
  Buffer<float> weights;  // One for each key, if any feature has them.
  Buffer<char> text;      // If any feature keeps it: each key's text, empty where there is none.
  Buffer<int64_t> text_offsets;
  std::vector<BadCell> bad;
};

// Where one feature writes.
struct Output {
  void add(int64_t key) { all.keys.push_back(key); }
  // Room for `count` more keys, for a loop that then resizes `all.keys` itself.
  int64_t* keys_with_room(size_t count) {
    all.keys.reserve(std::bit_ceil(all.keys.size() + count));
    return all.keys.data();
  }
  void note_text(const Cell& cell);  // Of the last key.
  void end_bag(size_t row) { ends[row] = all.keys.size(); }
  float* numbers_of(size_t row) const { return numbers + row * stride; }
  // Whether there is no problem.
  bool check(Problem problem, size_t row, size_t column, int64_t item = -1) {
    if (problem != Problem::kNone) [[unlikely]]
      all.bad.push_back({row, column, problem, item});
    return problem == Problem::kNone;
  }

  Encoded& all;
  int64_t* ends;
  float* numbers;
  size_t stride;
  bool keeps_text;
};

// Immutable, so any number of threads may use one.
class Feature {
 public:
  virtual ~Feature() = default;
  virtual void encode(const Input& input, Output& out) const = 0;

  std::vector<size_t> columns;  // Those that it reads.
  bool keyed = true;
  bool weighted = false;  // Then it gives each of its keys a weight.
  size_t width = 0;
};
using FeaturePtr = std::shared_ptr<Feature>;

// `keeps_text` is empty, or has a flag for each feature.
Encoded encode(std::span<const FeaturePtr> features, const Input& input,
               const std::vector<bool>& keeps_text = {});

}  // namespace longtail::features
