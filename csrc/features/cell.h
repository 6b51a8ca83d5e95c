// One raw value, whichever file or request it came from, and the ways in which it can be wrong.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace longtail::features {

struct Column;

// What is wrong with a cell. longtail/data/features/encoder.py words each.
enum class Problem : uint8_t {
  kNone,
  kType,
  kFraction,
  kInexact,
  kNotNumber,
  kAmbiguousNumber,
  kTooLarge,
  kNotTime,
  kNotLabel,
  kMixedLabels,
  kMissing,
  kNegative,
  kLongList,
  kCutList,
  kWeightCount,
  kVectorSize,
  kOutlier,
};

struct Cell {
  enum Kind : uint8_t { kMissing, kText, kInteger, kFloat, kDouble, kBool, kTime, kList, kOther };

  static Cell of_text(const char* data, size_t size) {
    return size ? Cell{.kind = kText, .data = data, .size = size} : Cell{};
  }
  static Cell of_text(std::string_view text) { return of_text(text.data(), text.size()); }
  template <class Integer>
  static Cell of_integer(Integer value) {
    return {.kind = kInteger, .integer = static_cast<int64_t>(value), .real = double(value)};
  }
  static Cell of_real(Kind kind, double value) {
    return std::isnan(value) ? Cell{} : Cell{.kind = kind, .real = value};
  }
  static Cell of_bool(bool value) { return {.kind = kBool, .real = double(value)}; }
  static Cell of_list(const Column* items, int64_t first, size_t size) {
    return {.kind = kList, .integer = first, .data = items, .size = size};
  }

  std::string_view text() const { return {static_cast<const char*>(data), size}; }
  const Column& items() const { return *static_cast<const Column*>(data); }

  Kind kind = kMissing;  // Null, NaN and empty text are all missing.
  int64_t integer = 0;   // An integer's key; a time's seconds since 1970; a list's first item.
  double real = 0;       // The value of any number or boolean; a time's microseconds.
  const void* data = nullptr;
  size_t size = 0;
};

constexpr int64_t kMillion = 1'000'000;

inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// Converts ticks, of which a second has a power of 1,000.
inline int64_t in_micros(int64_t ticks, int64_t a_second) {
  return a_second > kMillion ? floor_div(ticks, a_second / kMillion)
                             : ticks * (kMillion / a_second);
}

inline bool is_digit(char c) { return static_cast<unsigned>(c - '0') < 10; }
inline bool is_blank(char c) { return c == ' ' || c == '\t'; }

inline std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

// Equality that ignores the case of ASCII letters.
inline bool same_word(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c; };
  if (a.size() != b.size()) return false;
  for (size_t i = 0; i < a.size(); ++i) {
    if (lower(a[i]) != lower(b[i])) return false;
  }
  return true;
}

}  // namespace longtail::features
