// The kinds of feature and label. longtail/data/kinds.py says what each means.
#pragma once

#include <optional>
#include <tuple>

#include "features/encoder.h"

namespace longtail::features {

// `fallback` is the key of a row that would have none. The key `usual` is left out.
FeaturePtr id(size_t column, std::optional<int64_t> fallback, bool fold_booleans,
              std::optional<int64_t> usual);

struct ListRules {
  std::string separator;
  std::vector<std::string> other_separators;  // For a cell that lacks `separator`.
  size_t max_length;                          // 0 keeps all.
  std::optional<size_t> weights;              // Their column, unless they follow the next.
  std::string weight_separator;
  std::optional<int64_t> fallback, padding;
  bool fold_booleans;
};
FeaturePtr id_list(size_t column, ListRules rules);

// The first of these lists, with the key `gap` wherever it has no id and another has one. Null if
// one of them is no list.
FeaturePtr aligned(const std::vector<FeaturePtr>& lists, int64_t gap);

// A key for each combination of the parts' keys: XXH64 of those, as little-endian words. This
// reaches users' disks and can never change.
FeaturePtr cross(std::vector<FeaturePtr> parts);

struct NumberRules {
  std::optional<std::vector<double>> boundaries;  // Keyed if there are any. They must rise.
  std::optional<std::tuple<double, double, double>>
      scale;                         // Unit, mean and deviation, to give a number.
  std::pair<double, double> limits;  // Of what is scaled.
  bool float64, codes;
  std::string separator;         // If not empty, the number is the mean of a list.
  std::optional<int64_t> usual;  // A bucket that gives no key.
};
FeaturePtr number(size_t column, NumberRules rules);

// Part p's value v has the key 1000p + v, so this order reaches users' disks and can never change.
enum TimePart { kHour, kWeekday, kDay, kMonth, kHourOfWeek };
FeaturePtr timestamp(size_t column, std::vector<TimePart> parts, std::string format);

// `scales` is empty, or has a mean and a deviation for each position.
FeaturePtr vector(size_t column, size_t size, std::string separator,
                  std::vector<std::pair<double, double>> scales);

// The number as it is. Unless it is required, a missing one is NaN. One beyond `limits` is bad.
FeaturePtr value(size_t column, bool required, bool may_be_negative,
                 std::pair<double, double> limits);

// One key a row, which is the bits of a double: a time's seconds if there is a `format`, or else a
// number as `number` reads it. No cell is bad, and one that cannot be read is NaN.
FeaturePtr exact(size_t column, std::optional<std::string> format, std::string separator);

// 1 or 0. Without a named positive value, the cell must be one of the usual spellings.
FeaturePtr label(size_t column, std::optional<std::string> positive);

}  // namespace longtail::features
