#include "keys/text.h"

#include <optional>

#include "base/fault.h"
#include "keys/digits.h"
#include "keys/xxh64.h"

namespace longtail {
namespace {

std::optional<uint64_t> parse_integer(const uint8_t* text, size_t size) {
  if (size > 2 && text[size - 2] == '.' && text[size - 1] == '0') size -= 2;
  if (size == 1 && text[0] == '0') return 0;
  const bool negative = size > 0 && text[0] == '-';
  if (size == size_t{negative} || text[negative] == '0') return std::nullopt;
  uint64_t value = 0;
  for (size_t i = negative; i < size; ++i) {
    const unsigned digit = text[i] - unsigned{'0'};
    if (digit > 9 || __builtin_mul_overflow(value, 10u, &value) ||
        __builtin_add_overflow(value, digit, &value)) {
      return std::nullopt;
    }
  }
  if (!negative) return value;
  if (value > uint64_t{1} << 63) return std::nullopt;
  return 0 - value;
}

}  // namespace

int64_t text_key(const uint8_t* text, size_t size) {
  // Of the characters of an integer, none has bit 6 set. Every letter has.
  const bool has_letter = size >= 8 && (load_word(text) & 0x40 * kEachByte);
  const std::optional<uint64_t> integer = has_letter ? std::nullopt : parse_integer(text, size);
  return static_cast<int64_t>(integer ? *integer : xxh64(text, size));
}

template <class Offset>
size_t text_keys(std::span<const Offset> offsets, std::span<const uint8_t> bytes, int64_t* keys,
                 bool* present) {
  const auto limit = static_cast<int64_t>(bytes.size());
  size_t empty = 0;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    const int64_t begin = offsets[i], end = offsets[i + 1];
    if (begin < 0 || end < begin || end > limit) {
      throw Fault{"string_offsets", 0, static_cast<int64_t>(i), end, limit};
    }
    present[i] = end > begin;
    empty += end == begin;
    keys[i] = end > begin ? text_key(bytes.data() + begin, end - begin) : 0;
  }
  return empty;
}

template size_t text_keys(std::span<const int32_t>, std::span<const uint8_t>, int64_t*, bool*);
template size_t text_keys(std::span<const int64_t>, std::span<const uint8_t>, int64_t*, bool*);

}  // namespace longtail
