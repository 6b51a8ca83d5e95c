// What a cell means as a key, a number or a time. None of these takes a missing cell.
#pragma once

#include <cfloat>
#include <cmath>
#include <string>

#include "features/cell.h"
#include "keys/text.h"

namespace longtail::features {

// A file's decimal mark. Where it is not known, "1.234" has a point and "1,234" is refused.
enum class Decimal { kUnknown, kPoint, kComma };

inline constexpr std::string_view kCurrencies[] = {"$", "€", "£", "¥", "￥", "₹", "₩",
                                                   "₽", "₺", "₪", "₫", "₱",  "฿", "₴"};

inline int64_t boolean_key(bool value) { return text_key(value ? "true" : "false"); }

// A whole number is its own key below `bound`, the power of two where its type stops being exact.
// The bound itself is refused too: it is what the next integer rounds to.
template <class Float>
Problem float_key(Float value, Float bound, int64_t& key) {
  if (std::abs(value) >= bound) return Problem::kInexact;
  key = static_cast<int64_t>(value);
  return static_cast<Float>(key) == value ? Problem::kNone : Problem::kFraction;
}

Problem rarer_key(const Cell& cell, int64_t& key);
Problem rarer_number(const Cell& cell, Decimal decimal, double& value);

inline Problem to_key(const Cell& cell, int64_t& key) {
  if (cell.kind == Cell::kText) {
    key = text_key(cell.text());
  } else if (cell.kind == Cell::kInteger) {
    key = cell.integer;
  } else {
    return rarer_key(cell, key);
  }
  return Problem::kNone;
}

// Gives NaN for a word such as "NA". Whatever it gives fits float32.
inline Problem to_number(const Cell& cell, Decimal decimal, double& value) {
  if (cell.kind == Cell::kText && cell.size <= 9) {
    uint32_t whole = 0;
    bool digits = true;
    for (const char c : cell.text()) {
      digits &= is_digit(c);
      whole = whole * 10 + (c - '0');
    }
    if (digits) {
      value = whole;
      return Problem::kNone;
    }
  }
  if (cell.kind == Cell::kFloat && std::isfinite(cell.real)) {
    value = cell.real;
    return Problem::kNone;
  }
  return rarer_number(cell, decimal, value);
}

// Rounding to float32 makes text and binary files agree.
inline Problem to_number(const Cell& cell, Decimal decimal, float& value) {
  double wide = value;
  const Problem problem = to_number(cell, decimal, wide);
  value = static_cast<float>(wide);
  return problem;
}

// Whether the digits before `mark` could be thousands: 1.234 but not 0.234, 1234.567 or 1.23.
bool could_group(std::string_view text, char mark);

// Whether text is one of the usual spellings of a missing number or time.
bool is_missing_word(std::string_view text);

// Microseconds since 1970 in UTC. `format` is for strptime, or is "excel" or empty.
Problem to_micros(const Cell& cell, const std::string& format, int64_t& micros);

}  // namespace longtail::features
