#include "features/escapes.h"

#include <charconv>
#include <cstdint>
#include <string_view>

namespace longtail::features {
namespace {

bool take_hex(const char*& at, const char* end, int digits, uint32_t& value) {
  if (end - at < digits || std::from_chars(at, at + digits, value, 16).ptr != at + digits) {
    return false;
  }
  at += digits;
  return true;
}

void append_utf8(uint32_t point, std::string& out) {
  constexpr uint8_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  out += static_cast<char>(kLeads[more] | point >> 6 * more);
  for (int i = more - 1; i >= 0; --i) out += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
}

// `at` follows the backslash.
bool unescape(const char*& at, const char* end, std::string& out) {
  constexpr std::string_view kLetters = "\"'\\/bfnrt", kMeanings = "\"'\\/\b\f\n\r\t";
  const char letter = *at++;
  if (const size_t index = kLetters.find(letter); index != kLetters.npos) {
    out += kMeanings[index];
    return true;
  }
  const int digits = letter == 'u' ? 4 : letter == 'x' ? 2 : letter == 'U' ? 8 : 0;
  uint32_t point = 0, low = 0;
  if (!digits || !take_hex(at, end, digits, point) || point > 0x10ffff) return false;
  if (point >> 11 == 0xd800 >> 11) {  // Half of a surrogate pair.
    if (point >= 0xdc00 || !std::string_view(at, end).starts_with("\\u")) return false;
    if (!take_hex(at += 2, end, 4, low) || low >> 10 != 0xdc00 >> 10) return false;
    point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
  }
  append_utf8(point, out);
  return true;
}

}  // namespace

const char* unquote(const char* at, const char* end, std::string& out) {
  const char quote = *at++;
  while (at < end) {
    const char c = *at++;
    if (c == quote) return at;
    if (c != '\\') {
      out += c;
    } else if (at == end || !unescape(at, end, out)) {
      break;
    }
  }
  return nullptr;
}

bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    if (lead < 0x80) continue;
    const size_t more = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    if (lead < 0xc2 || lead > 0xf4 || i + more > text.size()) return false;
    uint32_t point = lead & 0x3f >> more;
    for (const size_t end = i + more; i < end; ++i) {
      if ((text[i] & 0xc0) != 0x80) return false;
      point = point << 6 | (text[i] & 0x3f);
    }
    constexpr uint32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
    if (point < kLeast[more] || point > 0x10ffff || point >> 11 == 0xd800 >> 11) return false;
  }
  return true;
}

}  // namespace longtail::features
