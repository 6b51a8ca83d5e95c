#include "features/values.h"

#include <algorithm>
#include <charconv>
#include <span>

namespace longtail::features {
namespace {

constexpr std::string_view kMissingWords[] = {
    "na",   "n/a", "#n/a",    "<na>", "n.a.", "nan", "-nan", "nat", "null",   "(null)",
    "none", "nil", "missing", "?",    "-",    "--",  ".",    "\\n", "\u2013", "\u2014"};
// Besides the comma and the point, these may set thousands apart.
constexpr std::string_view kGroupMarks[] = {" ", "'", "\u00a0", "\u202f", "\u2019"};
constexpr std::string_view kMinuses[] = {"-", "\u2212", "\u2013"};
constexpr std::string_view kSpaces[] = {" ", "\t", "\u00a0", "\u202f"};

// What stands around a number's digits.
struct Dress {
  int signs = 0, units = 0;
  bool negative = false, percent = false;
};

bool cut_prefix(std::string_view& text, std::span<const std::string_view> marks) {
  const auto mark = std::ranges::find_if(marks, [&](auto each) { return text.starts_with(each); });
  if (mark != marks.end()) text.remove_prefix(mark->size());
  return mark != marks.end();
}

bool cut_suffix(std::string_view& text, std::span<const std::string_view> marks) {
  const auto mark = std::ranges::find_if(marks, [&](auto each) { return text.ends_with(each); });
  if (mark != marks.end()) text.remove_suffix(mark->size());
  return mark != marks.end();
}

// Takes off signs, as in -5, (5) and 5-, and units, as in $5, 5 € and 5%, in any order.
Dress strip_sign_and_unit(std::string_view& text) {
  Dress dress;
  while (!text.empty()) {
    if (cut_prefix(text, kSpaces) || cut_suffix(text, kSpaces)) continue;
    if (text.starts_with('(') && text.ends_with(')')) {
      text = text.substr(1, text.size() - 2);
      ++dress.signs, dress.negative = true;
    } else if (cut_prefix(text, kMinuses) || cut_suffix(text, kMinuses)) {
      ++dress.signs, dress.negative = true;
    } else if (text.starts_with('+')) {
      text.remove_prefix(1);
      ++dress.signs;
    } else if (text.ends_with('%')) {
      text.remove_suffix(1);
      ++dress.units, dress.percent = true;
    } else if (cut_prefix(text, kCurrencies) || cut_suffix(text, kCurrencies)) {
      ++dress.units;
    } else {
      break;
    }
  }
  return dress;
}

bool parse(std::string_view text, double& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (stop != end || error == std::errc::invalid_argument) return false;
  if (error == std::errc::result_out_of_range) {
    const bool tiny = text.find("e-") != text.npos || text.find("E-") != text.npos;
    value = tiny ? 0 : HUGE_VAL;
  }
  return true;
}

// The decimal mark of an unsigned number, or 0 if that depends on what is not known.
char decimal_mark(std::string_view text, Decimal decimal) {
  const size_t comma = text.rfind(','), point = text.rfind('.');
  if (comma != text.npos && point != text.npos) return comma > point ? ',' : '.';
  if (comma == text.npos && point == text.npos) return '.';
  const char mark = comma != text.npos ? ',' : '.', other = mark == ',' ? '.' : ',';
  if (text.find(mark) != text.rfind(mark)) return other;
  if (!could_group(text, mark)) return mark;
  if (decimal == Decimal::kUnknown) return mark == '.' ? '.' : 0;
  return decimal == Decimal::kPoint ? '.' : ',';
}

// Rewrites an unsigned number with a point and no grouping. Groups must have three digits.
bool ungroup(std::string_view text, char mark, std::string& plain) {
  const char group = mark == '.' ? ',' : '.';
  size_t run = 0;
  bool grouped = false;
  while (!text.empty()) {
    size_t gap = text[0] == group;
    for (const std::string_view each : kGroupMarks) gap += text.starts_with(each) ? each.size() : 0;
    if (gap) {
      if (run == 0 || run > 3 || (grouped && run != 3)) return false;
      grouped = true;
      run = 0;
    } else if (is_digit(text[0])) {
      plain += text[0];
      ++run;
    } else {
      break;
    }
    text.remove_prefix(std::max<size_t>(gap, 1));
  }
  for (const char c : text) plain += c == mark ? '.' : c;
  return !grouped || run == 3;
}

Problem parse_number(std::string_view text, Decimal decimal, double& value) {
  if (decimal != Decimal::kComma && parse(text, value)) return Problem::kNone;
  text = trimmed(text);
  if (text.empty() || is_missing_word(text)) {
    value = NAN;
    return Problem::kNone;
  }
  if (same_word(text, "true") || same_word(text, "false")) {
    value = text.size() == 4;
    return Problem::kNone;
  }
  const Dress dress = strip_sign_and_unit(text);
  if (text.empty() || dress.signs > 1 || dress.units > 1) return Problem::kNotNumber;
  std::string plain = dress.negative ? "-" : "";
  const char mark = decimal_mark(text, decimal);
  if (!ungroup(text, mark ? mark : ',', plain) || !parse(plain, value)) return Problem::kNotNumber;
  if (dress.percent) value /= 100;
  return mark ? Problem::kNone : Problem::kAmbiguousNumber;
}

}  // namespace

bool could_group(std::string_view text, char mark) {
  const size_t at = text.find(mark);
  return at >= 1 && at <= 3 && text[0] != '0' && text.size() == at + 4 &&
         std::all_of(text.begin() + at + 1, text.end(), is_digit);
}

bool is_missing_word(std::string_view text) {
  return std::ranges::any_of(kMissingWords, [&](auto word) { return same_word(text, word); });
}

Problem rarer_key(const Cell& cell, int64_t& key) {
  if (cell.kind == Cell::kBool) {
    key = boolean_key(cell.real != 0);
    return Problem::kNone;
  }
  if (cell.kind != Cell::kFloat && cell.kind != Cell::kDouble) return Problem::kType;
  return float_key(cell.real, cell.kind == Cell::kFloat ? 0x1p24 : 0x1p53, key);
}

Problem rarer_number(const Cell& cell, Decimal decimal, double& value) {
  double wide = cell.real;
  if (cell.kind == Cell::kText) {
    const Problem problem = parse_number(cell.text(), decimal, wide);
    if (problem != Problem::kNone) return problem;
  } else if (cell.kind >= Cell::kTime) {
    return Problem::kType;
  }
  if (std::abs(wide) > FLT_MAX) return Problem::kTooLarge;
  value = wide;
  return Problem::kNone;
}

}  // namespace longtail::features
