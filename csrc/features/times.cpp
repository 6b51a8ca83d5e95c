#include <time.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <optional>

#include "features/values.h"

namespace longtail::features {
namespace {

using Micros = std::optional<int64_t>;  // Microseconds.

// Warehouses write the last day of 9999 for "never", which a time zone may move past that year.
constexpr int64_t kYear10001 = 253'433'923'200;

// Ways to write a date that leave no doubt about which part is the month. ISO's is read by hand.
constexpr const char* kDateFormats[] = {"%d %b %Y", "%d-%b-%Y",     "%d/%b/%Y", "%b %d, %Y",
                                        "%b %d %Y", "%a, %d %b %Y", "%d.%m.%Y"};

class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool done() const { return rest_.empty(); }
  bool take(std::string_view word) {
    const bool found = same_word(rest_.substr(0, word.size()), word);
    if (found) rest_.remove_prefix(word.size());
    return found;
  }
  bool take_one_of(std::string_view marks) {
    return !done() && marks.find(rest_[0]) != marks.npos && take(rest_.substr(0, 1));
  }
  bool number(size_t fewest, size_t most, int& value) {
    size_t n = value = 0;
    while (n < most && n < rest_.size() && is_digit(rest_[n]))
      value = value * 10 + rest_[n++] - '0';
    rest_.remove_prefix(n);
    return n >= fewest;
  }
  // The digits after a decimal mark.
  bool millionths(int& value) {
    const size_t before = rest_.size();
    if (!number(1, 6, value)) return false;
    for (size_t n = before - rest_.size(); n < 6; ++n) value *= 10;
    int finer;
    return number(0, 3, finer);
  }

 private:
  std::string_view rest_;
};

// What may follow a date: " 17:05", "T17:05:09.123+02:00", " 5:05 PM", " 17:05:09 UTC" or nothing.
Micros time_of_day(Scanner text) {
  int hour = 0, minute = 0, second = 0, fraction = 0, zone_hours = 0, zone_minutes = 0;
  if (text.done()) return 0;
  if (!text.take(", ") && !text.take_one_of(" T:_")) return {};
  if (!text.number(1, 2, hour) || !text.take(":") || !text.number(2, 2, minute)) return {};
  if (text.take(":") && !text.number(2, 2, second)) return {};
  if (text.take_one_of(".,") && !text.millionths(fraction)) return {};
  text.take(" ");
  if (const bool late = text.take("pm"); late || text.take("am")) {
    if (hour < 1 || hour > 12) return {};
    hour = hour % 12 + 12 * late;
    text.take(" ");
  }
  if (!text.take("z") && !text.take("utc")) text.take("gmt");
  const int sign = text.take("+") - text.take("-");
  if (sign && !text.number(1, 2, zone_hours)) return {};
  if (sign && (text.take(":") || !text.done()) && !text.number(2, 2, zone_minutes)) return {};
  if (!text.done() || hour > 23 || minute > 59 || second > 60 || zone_hours > 23) return {};
  const int minutes = (hour - sign * zone_hours) * 60 + minute - sign * zone_minutes;
  return (minutes * 60 + second) * kMillion + fraction;
}

Micros moment(int year, int month, int day, Micros time) {
  const auto date = std::chrono::year(year) / month / day;
  if (!time || !date.ok()) return {};
  return int64_t{std::chrono::sys_days(date).time_since_epoch().count()} * 86'400 * kMillion +
         *time;
}

Micros year_first(std::string_view whole) {
  Scanner text(whole);
  int year, month, day;
  const bool found = text.number(4, 4, year) && text.take_one_of("-/.") &&
                     text.number(1, 2, month) && text.take_one_of("-/.") && text.number(1, 2, day);
  return found ? moment(year, month, day, time_of_day(text)) : std::nullopt;
}

Micros formatted(const std::string& text, const char* format) {
  std::tm parts{};
  parts.tm_year = 70;
  parts.tm_mday = 1;
  const char* rest = strptime(text.c_str(), format, &parts);
  if (!rest || parts.tm_year < -900) return {};  // %Y would take the 24 of 1.2.24 for a year.
  Micros time = time_of_day(Scanner({rest, text.data() + text.size()}));
  const int64_t seconds = (parts.tm_hour * 60 + parts.tm_min) * 60 + parts.tm_sec - parts.tm_gmtoff;
  if (time) *time += seconds * kMillion;
  return moment(parts.tm_year + 1900, parts.tm_mon + 1, parts.tm_mday, time);
}

bool is_for_counts(const std::string& format) {
  return format.empty() || format == "%s" || format == "excel";
}

// A spreadsheet's days. Before the 61st it counts a leap day that 1900 did not have.
Micros day_number(double days) {
  constexpr double kFirst = 61, kOf1970 = 25'569, kOfYear10000 = 2'958'466;
  if (!(days >= kFirst && days < kOfYear10000)) return {};
  return std::llround((days - kOf1970) * 86'400) * kMillion;
}

// A count of seconds, or of thousandths, millionths or billionths: its size tells which. A small
// one is more likely a spreadsheet's day number or a date like 20240131, unless the format is "%s".
// `whole` is the same count as an integer, which a double may have rounded.
Micros counted(double count, std::optional<int64_t> whole, const std::string& format) {
  if (format == "excel") return day_number(count);
  if (format.empty() ? count != 0 && std::abs(count) < 1e8 : format != "%s") return {};
  for (int64_t each = 1; each <= 1'000'000'000; each *= 1000) {
    if (!(std::abs(count) < 1e11 * each)) continue;
    if (whole) return in_micros(*whole, each);
    const double seconds = std::floor(count / each), fraction = count / each - seconds;
    return int64_t(seconds) * kMillion + std::min<int64_t>(std::llround(fraction * 1e6), 999'999);
  }
  return {};
}

Micros from_text(std::string_view text, const std::string& format) {
  if (!is_for_counts(format)) {
    if (text.ends_with(".0") && text.find('.') == text.size() - 2) text.remove_suffix(2);
    if (const Micros found = formatted(std::string(text), format.c_str())) return found;
  }
  if (const Micros found = year_first(text)) return found;
  std::string pointed;
  if (format == "excel" && text.find_first_not_of("0123456789,") == text.npos) {
    std::ranges::replace(pointed = text, ',', '.');
    text = pointed;
  }
  double count;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error == std::errc() && stop == text.data() + text.size()) {
    int64_t whole;
    const auto [end, failure] = std::from_chars(text.data(), stop, whole);
    return counted(count, failure == std::errc() && end == stop ? Micros(whole) : Micros(), format);
  }
  for (const char* each : kDateFormats) {
    if (const Micros found = formatted(std::string(text), each)) return found;
  }
  return {};
}

}  // namespace

Problem to_micros(const Cell& cell, const std::string& format, int64_t& micros) {
  Micros found;
  if (cell.kind == Cell::kTime) {
    if (cell.integer > -100'000'000'000 && cell.integer < kYear10001) {
      found = cell.integer * kMillion + static_cast<int64_t>(cell.real);
    }
  } else if (cell.kind == Cell::kText) {
    found = from_text(trimmed(cell.text()), format);
  } else if (cell.kind > Cell::kDouble) {
    return Problem::kType;
  } else if (is_for_counts(format)) {
    const bool exact = cell.kind == Cell::kInteger && std::abs(cell.real) < 0x1p63;
    found = counted(cell.real, exact ? Micros(cell.integer) : Micros(), format);
  } else if (int64_t whole; to_key(cell, whole) == Problem::kNone) {
    found = from_text(std::to_string(whole), format);
  }
  micros = found.value_or(0);
  return found ? Problem::kNone : Problem::kNotTime;
}

}  // namespace longtail::features
