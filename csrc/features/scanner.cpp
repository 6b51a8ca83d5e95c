#include "features/scanner.h"

#include <bit>
#include <charconv>
#include <cstring>

#include "features/escapes.h"
#include "keys/text.h"

namespace longtail::features {
namespace {

constexpr size_t kMostDigits = 40;  // Of an integer.

// Sets the top bit of the first byte that is a quote, a backslash, a control or not ASCII, and of
// no byte before it.
uint64_t special_bytes(uint64_t word) {
  constexpr uint64_t kEach = 0x0101010101010101;
  const uint64_t quotes = (word ^ '"' * kEach) - kEach, slashes = (word ^ '\\' * kEach) - kEach;
  return (quotes | slashes | (word - ' ' * kEach) | word) & 0x80 * kEach;
}

}  // namespace

bool Scanner::text(std::string_view& out) {
  if (!sees('"')) return false;
  for (const char* next = at_ + 1; end_ - next >= 8; next += 8) {
    uint64_t word;
    std::memcpy(&word, next, sizeof word);
    if (const uint64_t special = special_bytes(word)) {
      next += std::countr_zero(special) / 8;
      if (*next != '"') break;
      out = {at_ + 1, next};
      at_ = next + 1;
      return true;
    }
  }
  return rarer_text(out);
}

bool Scanner::rarer_text(std::string_view& out) {
  constexpr std::string_view kEscapes = "\"\\/bfnrtu";
  const char* close = at_ + 1;
  bool escaped = false;
  for (; close < end_ && *close != '"'; ++close) {
    if (static_cast<uint8_t>(*close) < ' ') return false;
    if (*close != '\\') continue;
    if (++close == end_ || kEscapes.find(*close) == kEscapes.npos) return false;
    escaped = true;
  }
  out = {at_ + 1, close};
  if (close == end_ || !is_utf8(out)) return false;
  if (escaped) {
    if (!unquote(at_, end_, unescaped_.emplace_back())) return false;
    out = unescaped_.back();
  }
  at_ = close + 1;
  return true;
}

bool Scanner::scalar(Cell& out) {
  if (sees('"')) {
    std::string_view found;
    if (!text(found)) return false;
    out = Cell::of_text(found);
    return true;
  }
  if (at_ < end_ && (is_digit(*at_) || *at_ == '-')) return number(out);
  out = word("true") ? Cell::of_bool(true) : word("false") ? Cell::of_bool(false) : Cell{};
  return out.kind == Cell::kBool || word("null") || word("NaN");
}

bool Scanner::number(Cell& out) {
  const auto next_is = [&](char c) { return at_ < end_ && *at_ == c && ++at_; };
  const auto digits = [&] {
    const char* first = at_;
    while (at_ < end_ && is_digit(*at_)) ++at_;
    return at_ > first;
  };
  const char* begin = at_;
  next_is('-');
  if (!next_is('0') && !digits()) return false;
  const char* whole_end = at_;
  if (next_is('.') && !digits()) return false;
  if (next_is('e') || next_is('E')) {
    if (!next_is('+')) next_is('-');
    if (!digits()) return false;
  }
  const std::string_view written(begin, at_);
  int64_t integer;
  double real;
  if (at_ == whole_end && std::from_chars(begin, at_, integer).ec == std::errc()) {
    out = Cell::of_integer(integer);
  } else if (std::from_chars(begin, at_, real).ec != std::errc()) {
    return false;
  } else if (at_ == whole_end) {  // Past 64 bits it is hashed, as it would be in a text file.
    if (written.size() > kMostDigits) return false;
    out = {.kind = Cell::kInteger, .integer = text_key(written), .real = real};
  } else {
    out = Cell::of_real(Cell::kDouble, real);
  }
  out.data = written.data();
  out.size = written.size();
  return true;
}

bool Scanner::word(std::string_view wanted) {
  return std::string_view(at_, end_).starts_with(wanted) && (at_ += wanted.size());
}

bool Scanner::skip() {
  for (size_t depth = 0; at_ < end_;) {
    const char c = *at_;
    if (c == '"') {
      std::string_view ignored;
      if (!text(ignored)) return false;
      continue;
    }
    const bool closes = c == '}' || c == ']';
    if (depth == 0 && (closes || c == ',')) return true;
    depth += (c == '{' || c == '[') - closes;
    ++at_;
  }
  return false;
}

}  // namespace longtail::features
