#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include "features/items.h"
#include "features/kinds.h"
#include "keys/digits.h"

namespace longtail::features {
namespace {

constexpr int64_t kMissingBucket = -1;
constexpr int64_t kCounts = 2048;  // Most numbers in logs are small counts, so these are kept.
constexpr int64_t kNoCount = INT64_MAX;

// A code's key is its value's bits, flipped by a NaN's, so that none is the key of a bucket. This
// reaches users' disks and can never change.
constexpr int64_t kCodeBits = 0x7ff8'0000'0000'0000;
constexpr double kMostDeviations = 6;  // Of a vector's scaled number.

// NaN for a cell that is missing or bad.
inline double read_number(const Input& input, size_t row, size_t column, Output& out) {
  const Cell cell = input.columns[column].at(row);
  double value = NAN;
  if (cell.kind != Cell::kMissing) out.check(to_number(cell, input.decimal, value), row, column);
  return value;
}

// The mean of the numbers that a list has, or NaN.
double read_mean(const Input& input, size_t row, size_t column, std::string_view separator,
                 Items& items, Output& out) {
  if (!out.check(items.split(input.columns[column].at(row), separator), row, column)) return NAN;
  double sum = 0, count = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    float value = NAN;
    if (items[i].kind == Cell::kMissing) continue;
    if (!out.check(to_number(items[i], input.decimal_in_lists(), value), row, column, i)) break;
    if (!std::isnan(value)) sum += value, ++count;
  }
  return count ? sum / count : NAN;
}

struct Number : Feature, NumberRules {
  struct Result {
    int32_t bucket;
    float scaled;
  };

  void encode(const Input& input, Output& out) const override {
    if (codes || usual || !separator.empty()) return encode_any(input, out);
    const Column& column = input.columns[columns[0]];
    const int32_t* offsets = column.text_offsets();
    const size_t first = out.all.keys.size(), rows = input.rows;
    int64_t* keys = keyed ? out.keys_with_room(rows) + first : nullptr;
    const bool only_buckets = keys && !width && !offsets && !edges.empty();
    for (size_t row = only_buckets ? bucketize(input, keys, out) : 0; row < rows; ++row) {
      const int64_t count = offsets ? as_count(column, offsets[row], offsets[row + 1]) : kNoCount;
      const Result result = count < kCounts ? counts[count + 1]
                            : count < kNoCount
                                ? compute(count)
                                : result_of(read_number(input, row, columns[0], out));
      if (width) *out.numbers_of(row) = result.scaled;
      if (keys) {
        keys[row] = result.bucket;
        out.ends[row] = first + row + 1;
      }
    }
    if (keys) out.all.keys.resize(first + rows);
  }

  void encode_any(const Input& input, Output& out) const {
    Items items;
    for (size_t row = 0; row < input.rows; ++row) {
      const double value = separator.empty()
                               ? read_number(input, row, columns[0], out)
                               : read_mean(input, row, columns[0], separator, items, out);
      const Result result = result_of(value);
      if (width) *out.numbers_of(row) = result.scaled;
      if (!keyed) continue;
      if (result.bucket != usual) out.add(result.bucket);
      if (codes && result.bucket != usual && !std::isnan(value)) {
        const double code = value == std::floor(value) ? value : rounded(value);
        out.add(std::bit_cast<int64_t>(code + 0.0) ^ kCodeBits);  // -0 is 0.
      }
      out.end_bag(row);
    }
  }

  // Runs several searches side by side, since each step of one waits for the last. Returns how
  // many rows it did.
  size_t bucketize(const Input& input, int64_t* keys, Output& out) const {
    constexpr size_t kLanes = 8;
    const size_t first = out.all.keys.size(), rows = input.rows / kLanes * kLanes;
    const double* at = edges.data();
    for (size_t row = 0; row < rows; row += kLanes) {
      double values[kLanes];
      uint32_t lows[kLanes] = {};
      for (size_t i = 0; i < kLanes; ++i) {
        values[i] = rounded(read_number(input, row + i, columns[0], out));
      }
      for (uint32_t size = edges.size(); size > 1; size -= size / 2) {
        const uint32_t half = size / 2;
        for (size_t i = 0; i < kLanes; ++i) lows[i] += half & -(at[lows[i] + half] <= values[i]);
      }
      for (size_t i = 0; i < kLanes; ++i) {
        const int64_t bucket = lows[i] + (at[lows[i]] <= values[i]);
        keys[row + i] = std::isnan(values[i]) ? kMissingBucket : bucket;
        out.ends[row + i] = first + row + i + 1;
      }
    }
    return rows;
  }

  // Up to 8 digits as their value, and no text as -1, without a branch on which it is.
  static int64_t as_count(const Column& column, int64_t begin, int64_t end) {
    const auto size = static_cast<size_t>(end - begin);
    if (size > 8 || end < 8 || end > column.extent) return kNoCount;
    const uint64_t word = zero_padded(column.bytes + end, size);
    return all_digits(word) ? int64_t{digits_value(word)} - (size == 0) : kNoCount;
  }

  double rounded(double value) const { return float64 ? value : static_cast<float>(value); }

  Result result_of(double value) const {
    // Without a logarithm to save, the search costs less than a mispredicted branch.
    const bool kept = width && value >= 0 && value < kCounts && value == static_cast<int>(value);
    return kept ? counts[static_cast<int>(value) + 1] : compute(value);
  }

  Result compute(double value) const {
    if (std::isnan(value = rounded(value))) return {kMissingBucket, 0};
    // A binary search without branches, since each of its turns is a coin toss.
    size_t low = 0, size = edges.size();
    for (; size > 1; size -= size / 2) low += edges[low + size / 2] <= value ? size / 2 : 0;
    low += size && edges[low] <= value;
    if (!scale) return {static_cast<int32_t>(low), 0};
    const auto [unit, mean, deviation] = *scale;
    const double x = std::min(std::max(value, limits.first), limits.second) / unit;
    const double log = std::copysign(std::log1p(std::abs(x)), x);
    return {static_cast<int32_t>(low), static_cast<float>((log - mean) / deviation)};
  }

  std::vector<double> edges;               // The boundaries, rounded as values are.
  std::array<Result, 1 + kCounts> counts;  // For a missing number, then for 0, 1, 2...
};

struct Timestamp : Feature {
  void encode(const Input& input, Output& out) const override {
    using namespace std::chrono;
    for (size_t row = 0; row < input.rows; ++row) {
      const Cell cell = input.columns[columns[0]].at(row);
      int64_t count = 0;
      Problem problem = cell.kind ? to_micros(cell, format, count) : Problem::kMissing;
      count = floor_div(count, kMillion);
      if (problem == Problem::kNotTime && cell.kind == Cell::kText &&
          is_missing_word(trimmed(cell.text()))) {
        problem = Problem::kMissing;
      }
      if (problem != Problem::kMissing && out.check(problem, row, columns[0])) {
        const sys_seconds moment{seconds(count)};
        const sys_days today = floor<days>(moment);
        const year_month_day date(today);
        const int64_t hour = floor<hours>(moment - today).count();
        const int64_t day_of_week = weekday(today).iso_encoding() - 1;
        const int64_t values[] = {hour, day_of_week, unsigned{date.day()}, unsigned{date.month()},
                                  24 * day_of_week + hour};
        for (const TimePart part : parts) out.add(1000 * part + values[part]);
      }
      out.end_bag(row);
    }
  }

  std::vector<TimePart> parts;
  std::string format;
};

struct Vector : Feature {
  void encode(const Input& input, Output& out) const override {
    Items items;
    const Decimal decimal = width > 1 ? input.decimal_in_lists() : input.decimal;
    for (size_t row = 0; row < input.rows; ++row) {
      float* values = out.numbers_of(row);
      std::fill_n(values, width, 0.0f);
      const Cell cell = input.columns[columns[0]].at(row);
      if (cell.kind == Cell::kText && is_missing_word(cell.text())) continue;
      Problem problem = items.split(cell, separator);
      if (items.size() != 0 && items.size() != width) problem = Problem::kVectorSize;
      if (!out.check(problem, row, columns[0])) continue;
      for (size_t i = 0; i < items.size(); ++i) {
        if (items[i].kind == Cell::kMissing) continue;
        if (!out.check(to_number(items[i], decimal, values[i]), row, columns[0], i)) break;
        values[i] = std::isnan(values[i]) ? 0 : scaled(values[i], i);
      }
    }
  }

  float scaled(float value, size_t position) const {
    if (scales.empty()) return value;
    const auto [mean, deviation] = scales[position];
    if (!(deviation > 0)) return 0;
    return std::clamp((value - mean) / deviation, -kMostDeviations, kMostDeviations);
  }

  std::string separator;
  std::vector<std::pair<double, double>> scales;
};

struct Value : Feature {
  void encode(const Input& input, Output& out) const override {
    for (size_t row = 0; row < input.rows; ++row) {
      const size_t before = out.all.bad.size();
      const float value = *out.numbers_of(row) = read_number(input, row, columns[0], out);
      if (out.all.bad.size() > before) continue;
      if (required && std::isnan(value)) out.check(Problem::kMissing, row, columns[0]);
      if (!may_be_negative && value < 0) out.check(Problem::kNegative, row, columns[0]);
      if (value < limits.first || value > limits.second) {
        out.check(Problem::kOutlier, row, columns[0]);
      }
    }
  }

  bool required = false, may_be_negative = true;
  std::pair<double, double> limits;
};

struct Exact : Feature {
  void encode(const Input& input, Output& out) const override {
    Items items;
    const size_t before = out.all.bad.size(), column = columns[0];
    for (size_t row = 0; row < input.rows; ++row) {
      out.add(std::bit_cast<int64_t>(format ? seconds(input.columns[column].at(row))
                                     : separator.empty()
                                         ? read_number(input, row, column, out)
                                         : read_mean(input, row, column, separator, items, out)));
      out.end_bag(row);
      out.all.bad.resize(before);
    }
  }

  double seconds(const Cell& cell) const {
    int64_t count;
    if (!cell.kind || to_micros(cell, *format, count) != Problem::kNone) return NAN;
    const int64_t whole = floor_div(count, kMillion);
    return double(whole) + double(count - whole * kMillion) / kMillion;
  }

  std::optional<std::string> format;
  std::string separator;
};

template <class Kind>
std::shared_ptr<Kind> make(size_t column, bool keyed, size_t width) {
  auto feature = std::make_shared<Kind>();
  feature->columns = {column};
  feature->keyed = keyed;
  feature->width = width;
  return feature;
}

}  // namespace

FeaturePtr number(size_t column, NumberRules rules) {
  auto feature = make<Number>(column, rules.boundaries.has_value(), rules.scale.has_value());
  static_cast<NumberRules&>(*feature) = std::move(rules);
  feature->edges = feature->boundaries.value_or(std::vector<double>());
  for (double& edge : feature->edges) edge = feature->rounded(edge);
  for (int i = -1; i < kCounts; ++i) feature->counts[i + 1] = feature->compute(i < 0 ? NAN : i);
  return feature;
}

FeaturePtr timestamp(size_t column, std::vector<TimePart> parts, std::string format) {
  auto feature = make<Timestamp>(column, true, 0);
  feature->parts = std::move(parts);
  feature->format = std::move(format);
  return feature;
}

FeaturePtr vector(size_t column, size_t size, std::string separator,
                  std::vector<std::pair<double, double>> scales) {
  auto feature = make<Vector>(column, false, size);
  feature->scales = std::move(scales);
  feature->separator = std::move(separator);
  return feature;
}

FeaturePtr value(size_t column, bool required, bool may_be_negative,
                 std::pair<double, double> limits) {
  auto feature = make<Value>(column, false, 1);
  feature->required = required;
  feature->may_be_negative = may_be_negative;
  feature->limits = limits;
  return feature;
}

FeaturePtr exact(size_t column, std::optional<std::string> format, std::string separator) {
  auto feature = make<Exact>(column, true, 0);
  feature->format = std::move(format);
  feature->separator = std::move(separator);
  return feature;
}

}  // namespace longtail::features
